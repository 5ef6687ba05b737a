"""Finds data that a run would reach twice: in a copy, or in folders prepared from the same files.

Each source holds out its own end, so the second occurrence would train on held-out text.
"""

import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from monarch_slurm.data.parts import Part, Source
from monarch_slurm.data.prepared import DOCUMENTS_FILE, read_inputs

# Unrelated collections often share a few small files, such as a licence.
_TOLERATED_BYTES = 2**20
_TOLERATED_SHARE = 0.01


def without_copies(source: Source) -> Source:
    """Leaves out each part whose files have the same content as those of an earlier part."""
    firsts: dict[tuple[str, ...], Part] = {}
    kept, copies = [], []
    for part in source.parts:
        content = tuple(file.digest for file in part.files)
        if content in firsts and part.length:
            copies.append(f"{part.path} has the same content as {firsts[content].path}")
        else:
            kept.append(firsts.setdefault(content, part) if part.length else part)
    if copies:
        others = f" So do {len(copies) - 1:,} other copies." * (len(copies) > 1)
        print(f"note: {source.name}: {copies[0]}, and counts once.{others}", file=sys.stderr)
    return replace(source, parts=kept)


def has_copies(source: Source) -> bool:
    contents = [tuple(file.digest for file in part.files) for part in source.parts if part.length]
    return len(set(contents)) < len(contents)


def find_overlap(sources: list[Source], home: Path) -> str | None:
    """Names two parts that hold the same data, or returns None if there are none."""
    owners: dict[str, tuple[int, Part]] = {}
    totals = []
    for index, source in enumerate(sources):
        contents = [_contents(part, home) for part in source.parts]
        totals.append(sum(sum(sizes.values()) for sizes in contents))
        shared: Counter[int] = Counter()
        for part, sizes in zip(source.parts, contents, strict=True):
            for digest, size in sizes.items():
                if digest not in owners:
                    owners[digest] = index, part
                    continue
                other, first = owners[digest]
                shared[other] += size
                smaller = min(totals[index], totals[other])
                if shared[other] > min(_TOLERATED_BYTES, _TOLERATED_SHARE * smaller):
                    return f"{_name(source, part)} shares data with {_name(sources[other], first)}"
    return None


def _contents(part: Part, home: Path) -> dict[str, int]:
    """By digest, the size of each file that holds the part's tokens or that they were made from."""
    sizes = {file.digest: file.size for file in part.files if not _is_index(part, file.path)}
    return sizes | read_inputs(home / part.path) if part.kind == "prepared" else sizes


def _is_index(part: Part, path: str) -> bool:
    """Different data has equal indexes if its documents are equally long."""
    return part.kind != "bytes" and path.endswith((".idx", DOCUMENTS_FILE))


def _name(source: Source, part: Part) -> str:
    """A part that the launch tokenized has no path that the user would know."""
    return f"{part.path} ({source.name})" if Path(part.path).is_absolute() else source.name
