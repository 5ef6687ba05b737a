"""Turns the paths of a recipe into parts: read in place, or tokenized here if they are small."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.data.arrays import recent_files
from monarch_slurm.data.megatron import MegatronTokens, index_of
from monarch_slurm.data.parts import Part
from monarch_slurm.data.paths import is_json_lines, matches, packing_of, require_files
from monarch_slurm.data.prepared import TOKENIZER, Manifest, finished_manifest, is_prepared
from monarch_slurm.data.preparing import prepare_small
from monarch_slurm.data.vocabulary import BYTES, ByteTokenizer, Tokenizer
from monarch_slurm.errors import InputError

SMALL_BYTES = 64 * 2**20
"""The most that is tokenized at launch, over all files."""

_PREPARE = "`monarch-slurm data prepare FILE... --out DIR --tokenizer NAME`"


def expand(patterns: list[str]) -> list[str]:
    """Files, prepared folders and Megatron indexes, each once."""
    paths = []
    for pattern in patterns:
        found = _usable(pattern) or _usable(f"{pattern}.idx")
        require_files(pattern, found)
        if folder := next(filter(is_prepared, sorted({*map(os.path.dirname, found)})), None):
            raise InputError(f"{pattern} is inside prepared data. Name its folder, {folder}.")
        paths += [path if os.path.isdir(path) else index_of(path) or path for path in found]
    return list(dict.fromkeys(paths))


def own_tokenizer(paths: list[str]) -> str | None:
    """The tokenizer of a recipe that names none."""
    if folder := next(filter(os.path.isdir, paths), None):
        is_bytes = finished_manifest(Path(folder)).tokenizer == BYTES
        return BYTES if is_bytes else os.path.join(folder, TOKENIZER)
    return None if any(map(index_of, paths)) else BYTES


@dataclass(frozen=True)
class Gatherer:
    kind: str
    tokenizer: Tokenizer | None
    scratch: Path

    def require_small(self, paths: list[str]) -> None:
        size = sum(os.path.getsize(path) for path in paths if self._needs_tokenizing(path))
        if size > SMALL_BYTES:
            raise InputError(
                f"{size / 2**20:.0f} MiB are not yet tokenized, and a launch takes on at most "
                f"{SMALL_BYTES // 2**20} MiB. Run {_PREPARE}, and name DIR here."
            )

    def parts(self, paths: list[str]) -> list[Part]:
        parts: list[Part] = []
        for is_raw, group in itertools.groupby(paths, self._needs_tokenizing):
            alike = list(group)
            parts += [self._tokenized(alike)] if is_raw else map(self._in_place, alike)
        return parts

    def _needs_tokenizing(self, path: str) -> bool:
        if os.path.isdir(path) or index_of(path):
            return False
        if packing := packing_of(path):
            raise InputError(
                f"{path} is a {packing} file. Unpack it, or run {_PREPARE} and name DIR here."
            )
        is_bytes = isinstance(self.tokenizer, ByteTokenizer)
        return not is_bytes or is_json_lines(path) or self.kind == "chat"

    def _tokenized(self, paths: list[str]) -> Part:
        if self.tokenizer is None:
            raise InputError(
                f"{paths[0]} needs the tokenizer that made the Megatron files beside it. "
                "Set data.tokenizer."
            )
        folder, manifest = prepare_small(paths, self.scratch / "tokens", self.tokenizer, self.kind)
        return self._prepared(str(folder.relative_to(self.scratch)), manifest)

    def _in_place(self, path: str) -> Part:
        if os.path.isdir(path):
            return self._prepared(path, finished_manifest(Path(path)))
        if not index_of(path):
            return Part("bytes", path, os.path.getsize(path))
        if self.kind == "chat":
            raise InputError(f"{path} marks no replies. Set data.format=text.")
        return Part("megatron", path, MegatronTokens(recent_files(), path).count)

    def _prepared(self, path: str, manifest: Manifest) -> Part:
        if manifest.kind != self.kind:
            raise InputError(
                f"{path} was prepared as {manifest.kind}, and data.format is {self.kind}. "
                f"Set data.format={manifest.kind}, or prepare it with --format {self.kind}."
            )
        if self.tokenizer is None or manifest.tokenizer != self.tokenizer.fingerprint(self.kind):
            raise InputError(
                f"{path} was prepared with another tokenizer than this run's. "
                "Prepare it again with the run's, or set data.tokenizer to its own."
            )
        return Part(
            "prepared", path, manifest.documents if self.kind == "chat" else manifest.tokens
        )


def _usable(pattern: str) -> list[str]:
    return [path for path in matches(pattern) if os.path.isfile(path) or is_prepared(path)]
