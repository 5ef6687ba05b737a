"""Resolves a recipe's paths, globs and mixtures to sources, and the files of each to parts.

A file is read in place if it already holds tokens. Otherwise it is tokenized here, if it is small.
"""

import itertools
import os
import shutil
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from monarch_slurm.data import token_files
from monarch_slurm.data.corpus import Part
from monarch_slurm.data.formats import COMPRESSIONS, Container, binary_format_of, format_of
from monarch_slurm.data.paths import (
    error_context,
    file_identity,
    glob_paths,
    require_files,
    unique_files,
)
from monarch_slurm.data.prepare import prepare_small, prepared_before, rendered_tools_otherwise
from monarch_slurm.data.readers import parquet_bytes
from monarch_slurm.data.sampler import whole_shares
from monarch_slurm.data.token_files import PreparedManifest, is_prepared, megatron_index_path
from monarch_slurm.data.tokenizer import BYTES, ByteTokenizer, Tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe

SMALL_BYTES = 64 * 2**20
"""The most bytes that are tokenized at launch, over all files."""

_PREPARE = "`monarch-slurm data prepare FILE... --out DIR --tokenizer NAME`"


def expand_patterns(patterns: list[str]) -> list[str]:
    """Returns the files, prepared folders and Megatron indexes that match, each name once."""
    paths = []
    for pattern in patterns:
        found = _usable(pattern) or _usable(f"{pattern}.idx")
        require_files(pattern, found)
        real = [os.path.realpath(path) for path in found if os.path.islink(path)]
        if folder := next(filter(is_prepared, sorted({*map(os.path.dirname, found + real)})), None):
            raise InputError(f"{pattern} is inside prepared data. Name its folder, {folder}.")
        paths += [p if os.path.isdir(p) else megatron_index_path(p) or p for p in found]
    return list(dict.fromkeys(paths))


def data_identity(path: str) -> Hashable:
    """Returns a value that is equal for two expanded paths whose tokens are in the same file."""
    if os.path.isdir(path):
        tokens = os.path.join(path, PreparedManifest.read(Path(path)).shard_name(0))
    else:
        tokens = token_files.megatron_bin_path(path) if megatron_index_path(path) else path
    return file_identity(tokens) if os.path.exists(tokens) else path


def default_tokenizer(paths: list[str]) -> str | None:
    """Infers the tokenizer from the data. Returns None for Megatron files, which name none."""
    if folder := next(filter(os.path.isdir, paths), None):
        is_bytes = token_files.finished_manifest(Path(folder)).tokenizer == BYTES
        return BYTES if is_bytes else os.path.join(folder, token_files.TOKENIZER_DIR)
    return None if any(map(megatron_index_path, paths)) else BYTES


@dataclass(frozen=True)
class PartBuilder:
    """Turns the paths of a source into parts, and tokenizes those that need it into `scratch`."""

    kind: str
    tokenizer: Tokenizer | None
    scratch: Path
    earlier_folders: list[Path]
    """The folders that the last launch tokenized, which are reused if their inputs are equal."""
    earlier_texts: set[tuple[str, int]]
    """The name and size of each file that the run has read in place, and so must go on reading."""
    earlier_contents: set[str]
    """The `content` of each prepared part that an earlier launch has accepted."""

    def require_small(self, paths: list[str]) -> None:
        """Raises InputError if more than `SMALL_BYTES` would have to be tokenized at launch."""
        size = sum(_raw_bytes(path) for path in paths if self._needs_tokenizing(path))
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
        if os.path.isdir(path) or megatron_index_path(path):
            return False
        is_bytes = isinstance(self.tokenizer, ByteTokenizer) and self.kind == "text"
        if is_bytes and (os.path.basename(path), os.path.getsize(path)) in self.earlier_texts:
            return False
        if (compression := binary_format_of(path)) in COMPRESSIONS:
            raise InputError(
                f"{path} is a {compression} file. Unpack it, or run {_PREPARE} and name DIR here."
            )
        return not is_bytes or format_of(path) is not Container.TEXT

    def _tokenized(self, paths: list[str]) -> Part:
        if self.tokenizer is None:
            raise InputError(
                f"{paths[0]} needs the tokenizer that made the Megatron files beside it. "
                "Set data.tokenizer."
            )
        parent = self.scratch / "tokens"
        if kept := prepared_before(paths, self.earlier_folders, self.tokenizer, self.kind):
            folder, manifest = parent / kept.name, PreparedManifest.read(kept)
            if not folder.exists():
                shutil.copytree(kept, folder)
        else:
            folder, manifest = prepare_small(paths, parent, self.tokenizer, self.kind)
            if manifest.skipped:
                others = " and the files after it" if paths[1:] else ""
                print(f"note: skipped {manifest.skipped} in {paths[0]}{others}.", file=sys.stderr)
        return self._prepared(str(folder.relative_to(self.scratch)), manifest)

    def _in_place(self, path: str) -> Part:
        if os.path.isdir(path):
            manifest = token_files.finished_manifest(Path(path))
            part = self._prepared(path, manifest)
            self._require_same_tool_template(part, manifest)
            return part
        if not megatron_index_path(path):
            return Part("bytes", path, os.path.getsize(path))
        if self.kind == "chat":
            raise InputError(f"{path} marks no replies. Set data.format=text.")
        tokens = token_files.MegatronTokens(token_files.CheckedReader(), path)
        return Part("megatron", path, tokens.count)

    def _prepared(self, path: str, manifest: PreparedManifest) -> Part:
        if manifest.kind != self.kind:
            raise InputError(
                f"{path} was prepared as {manifest.kind}, and data.format is {self.kind}. "
                f"Set data.format={manifest.kind}, or prepare it with --format {self.kind}."
            )
        if self.tokenizer is None or manifest.tokenizer != self.tokenizer.fingerprint(self.kind):
            own = f"{path}/{token_files.TOKENIZER_DIR}"
            hint = f" If only the chat template differs, set data.chat_template={own}."
            raise InputError(
                f"{path} was prepared with another tokenizer than this run's. "
                "Prepare it again with the run's, or set data.tokenizer to its own."
                + (hint if self.kind == "chat" else "")
            )
        length = manifest.documents if self.kind == "chat" else manifest.tokens
        return Part("prepared", path, length, manifest.content.decode())

    def _require_same_tool_template(self, part: Part, manifest: PreparedManifest) -> None:
        if self.tokenizer is None or part.content in self.earlier_contents:
            return
        if rendered_tools_otherwise(Path(part.path), manifest, self.tokenizer):
            raise InputError(
                f"{part.path} was prepared with another tool_use chat template than this run's. "
                "Prepare it again with the run's, or set "
                f"data.chat_template={part.path}/{token_files.TOKENIZER_DIR}."
            )


def _raw_bytes(path: str) -> int:
    return parquet_bytes(path) if binary_format_of(path) == "Parquet" else os.path.getsize(path)


def _usable(pattern: str) -> list[str]:
    return [path for path in glob_paths(pattern) if os.path.isfile(path) or is_prepared(path)]


@dataclass(frozen=True)
class SourcePaths:
    """A source as the recipe names it, with the paths that its pattern matched."""

    key: str
    """The recipe key that names it first."""
    pattern: str | None
    paths: list[str]
    share: int
    """The source's integer weight in the first mixture, or 0 if a later phase adds it."""

    @property
    def name(self) -> str:
        return f"{self.key}: {self.pattern}" if self.pattern else self.key

    @cached_property
    def identities(self) -> list[Hashable]:
        return [data_identity(path) for path in self.paths]


def resolve_sources(
    recipe: Recipe, key: str, allows_repeats: bool
) -> tuple[list[SourcePaths], dict[int, list[int]]]:
    """Returns the sources in order of appearance, and a map from each phase's step to its weights.

    `allows_repeats` is for a run that release 0.2.0 began, whose samples must stay as they were.
    """
    sources, later = _first_sources(recipe, key, allows_repeats), {}
    for step, phase in sorted(recipe.phases.items()):
        if not phase.mixture:
            continue
        key = f"phases.{step}.mixture"
        shares: dict[int, int] = {}
        for pattern, share in _shares(key, phase.mixture).items():
            with error_context(key):
                source = SourcePaths(key, pattern, _paths([pattern], allows_repeats), 0)
                index = _place(source, sources)
            shares[index] = shares.get(index, 0) + share
        later[step] = [shares.get(index, 0) for index in range(len(sources))]
    return sources, later


def resolve_validation(recipe: Recipe, trained: list[SourcePaths]) -> SourcePaths | None:
    """Returns `data.validation_files` as a source, and refuses a file that is also trained on."""
    key = "data.validation_files"
    if not recipe.data.validation_files:
        return None
    with error_context(key):
        found = SourcePaths(key, None, _paths(recipe.data.validation_files, False), 0)
        for source in trained:
            if shared := _shared_path(found, source):
                raise InputError(
                    f"{shared} is also in {source.name}, so it would be trained on. "
                    f"Leave it out of {source.key}."
                )
    return found


def _paths(patterns: list[str], allows_repeats: bool) -> list[str]:
    paths = expand_patterns(patterns)
    return paths if allows_repeats else unique_files(paths, data_identity)


def _first_sources(recipe: Recipe, key: str, allows_repeats: bool) -> list[SourcePaths]:
    data = recipe.data
    if not (data.mixture or data.files):
        raise InputError("data.files is empty. List the text files to train on, or globs of them.")
    if data.mixture and data.files:
        raise InputError("data.files and data.mixture are both set. Keep one: data.files=[].")
    shares = _shares(key, data.mixture)
    with error_context(key):
        sources = [
            SourcePaths(key, name, _paths([name], allows_repeats), share)
            for name, share in shares.items()
        ] or [SourcePaths(key, None, _paths(data.files, allows_repeats), 1)]
        if not allows_repeats:
            for index, source in enumerate(sources):
                _refuse_overlap(source, sources[:index], "Give each file to one source only.")
    return sources


def _shares(key: str, mixture: dict[str, float | None]) -> dict[str, int]:
    weights = []
    for pattern, weight in mixture.items():
        if weight is None or not 0 < weight < float("inf"):
            raise InputError(
                f"{key}: the weight of {pattern} must be above 0, and is {weight}. "
                "To leave the source out, give it null."
            )
        weights.append(weight)
    return dict(zip(mixture, whole_shares(weights), strict=True))


def _place(new: SourcePaths, sources: list[SourcePaths]) -> int:
    """Returns the index of the source with the same files, and appends `new` if there is none."""
    same = [index for index, source in enumerate(sources) if source.identities == new.identities]
    if same:
        return next((index for index in same if sources[index].pattern == new.pattern), same[0])
    fix = "A phase names exactly that source's files, in its order, or none of them."
    _refuse_overlap(new, sources, fix)
    sources.append(new)
    return len(sources) - 1


def _shared_path(new: SourcePaths, other: SourcePaths) -> str | None:
    known, pairs = set(other.identities), zip(new.paths, new.identities, strict=True)
    return next((path for path, identity in pairs if identity in known), None)


def _refuse_overlap(new: SourcePaths, sources: list[SourcePaths], fix: str) -> None:
    for source in sources:
        if shared := _shared_path(new, source):
            raise InputError(
                f"{new.pattern} shares {shared} with {source.name}, so samples would repeat "
                f"and held-out text be trained on. {fix}"
            )
