"""Finds the conversations that `model.seq_len` cuts, so that those without a reply are left out."""

import hashlib
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from monarch_slurm.data.arrays import CheckedReader
from monarch_slurm.data.parts import Source, Truncation
from monarch_slurm.data.prepared import REPLY_BIT, PreparedTokens
from monarch_slurm.errors import InputError

_FOLDER = "truncated"


def with_truncations(
    sources: list[Source], earlier: list[Source], seq_len: int, scratch: Path, home: Path
) -> list[Source]:
    """Returns chat sources with their `truncation`, whose files it writes under `scratch`.

    `earlier` are the sources of a run that resumes. What was found for them is under `home`, and
    is not searched for again.
    """
    known = {each.truncation.path: each.truncation for each in earlier if each.truncation}
    checked = []
    for index, source in enumerate(sources):
        if index < len(earlier) and not earlier[index].truncation:
            checked.append(source)  # release 0.2.0 left none out, and the order must not change
            continue
        identity = repr([seq_len, *(part.content for part in source.parts)])
        path = f"{_FOLDER}/{hashlib.sha256(identity.encode()).hexdigest()[:16]}.u64"
        truncation = known.get(path)
        if not (truncation and _is_intact(truncation, home)):
            truncation = _search(source, seq_len, scratch, path)
        elif not (scratch / path).exists():
            _write(scratch / path, (home / path).read_bytes())
        _report(source, truncation, seq_len)
        checked.append(replace(source, truncation=truncation))
    return checked


def _is_intact(truncation: Truncation, home: Path) -> bool:
    file = home / truncation.path
    return file.exists() and zlib.crc32(file.read_bytes()) == truncation.crc


def _search(source: Source, seq_len: int, scratch: Path, path: str) -> Truncation:
    """Reads the index of each part, and the tokens of only those conversations that are long."""
    opener, first, shortened = CheckedReader(), 0, 0
    left_out: list[int] = []
    for part in source.parts:
        tokens = part.open(opener, scratch)
        assert isinstance(tokens, PreparedTokens)
        for number, length in tokens.documents_longer_than(seq_len + 1):
            counted = tokens.document(number, length) >= REPLY_BIT
            if not counted[1 : seq_len + 1].any():
                left_out.append(first + number)
            else:
                shortened += bool(counted[seq_len + 1 :].any())
        first += part.length
    content = (np.array(left_out, np.int64) - np.arange(len(left_out))).astype("<u8").tobytes()
    _write(scratch / path, content)
    return Truncation(path, zlib.crc32(content), len(left_out), shortened)


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content)


def _report(source: Source, truncation: Truncation, seq_len: int) -> None:
    total = sum(part.length for part in source.parts)
    if truncation.left_out == total:
        raise InputError(
            f"{source.name}: no reply starts within model.seq_len ({seq_len}) tokens, so there is "
            "nothing to learn. Raise model.seq_len."
        )
    effects = {
        "cuts off all replies of {:,}, which are left out": truncation.left_out,
        "cuts off a part of the replies of {:,}": truncation.shortened,
    }
    if found := ", and ".join(text.format(count) for text, count in effects.items() if count):
        print(
            f"note: {source.name} has {total:,} conversations. model.seq_len ({seq_len}) {found}.",
            file=sys.stderr,
        )
