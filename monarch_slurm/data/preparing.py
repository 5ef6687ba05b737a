"""Tokenizes files into a prepared folder: `data prepare`, and small files at launch."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from monarch_slurm.data.checksums import checksums_of
from monarch_slurm.data.chunks import DEFAULT_FIELDS, ChunkReader
from monarch_slurm.data.encoding import ChunkTokenizer, TokenizedChunk
from monarch_slurm.data.feed import InputChunk, read_chunks, was_made_from
from monarch_slurm.data.paths import error_context, glob_paths, require_files, unique_files
from monarch_slurm.data.pool import tokenize_in_pool
from monarch_slurm.data.prepared import (
    TOKENIZER_DIR,
    PreparedManifest,
    finished_manifest,
    is_prepared,
    require_intact,
)
from monarch_slurm.data.progress import show_progress
from monarch_slurm.data.shards import ShardWriter
from monarch_slurm.data.vocabulary import ByteTokenizer, Tokenizer, find_tokenizer
from monarch_slurm.errors import InputError

SHARD_TOKENS = 2**30
COMMIT_SECONDS = 2.0

_PROBLEMS_SHOWN = 10
_LOCK = ".prepare.lock"


def prepare_folder(
    patterns: Sequence[str],
    out: str,
    tokenizer_name: str,
    *,
    kind: str = "text",
    field: str | None = None,
    chat_template: str | None = None,
    workers: int | None = None,
    skip_bad: bool = False,
) -> PreparedManifest:
    """Starts or resumes. The folder's bytes depend neither on `workers` nor on interruptions."""
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, and is {workers}.")
    folder = Path(_absolute(out))
    with error_context("INPUT"):
        paths = _input_files(patterns, folder)
    tokenizer = find_tokenizer("--tokenizer", tokenizer_name, chat_template)
    reader, encoder, blank = _tools(tokenizer, kind, field)
    with error_context("INPUT"):
        for path in paths:
            reader.format_of(path)
    with _claimed(folder):
        manifest = _begin(folder, blank, tokenizer)
        if manifest.checks_whole_inputs:  # a folder of release 0.2.0 goes on as it began
            paths = unique_files(paths)
        chunks = read_chunks(paths, reader, manifest)
        if manifest.finished:
            if any(chunks):
                raise InputError(f"{folder} is finished, from fewer files. Choose another --out.")
        else:
            writer = ShardWriter(folder, manifest)
            writer.rewind()
            _fill(writer, chunks, encoder, workers, sum(map(os.path.getsize, paths)), skip_bad)
            _finish(writer, paths)
        # Reading the folder back also caches its checksums, which spares the first launch that.
        manifest = finished_manifest(folder)
        files = checksums_of([str(folder / name) for name in manifest.file_sizes()])
        require_intact(folder, manifest, files)
        return manifest


def prepare_small(
    paths: list[str], parent: Path, tokenizer: Tokenizer, kind: str
) -> tuple[Path, PreparedManifest]:
    """In this process, which may have threads, and into a folder named by its content."""
    reader, encoder, blank = _tools(tokenizer, kind, None)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as aside:
        draft = Path(aside, "draft")
        draft.mkdir()
        writer = ShardWriter(draft, blank)
        for fed in read_chunks(paths, reader, blank):
            encoded = encoder.encode(fed.chunk)
            _refuse_bad_records(encoded)
            writer.append(encoded, fed)
        manifest = _finish(writer, paths)
        folder = parent / hashlib.sha256(manifest.content).hexdigest()[:16]
        if not folder.exists():
            draft.rename(folder)
    return folder, manifest


def prepared_before(
    paths: list[str], folders: Iterable[Path], tokenizer: Tokenizer, kind: str
) -> Path | None:
    """The one of `folders` that `prepare_small` made from these inputs, if it is intact."""
    for folder in folders:
        with contextlib.suppress(InputError, OSError):
            manifest = finished_manifest(folder)
            is_alike = (manifest.kind, manifest.tokenizer) == (kind, tokenizer.fingerprint(kind))
            if is_alike and was_made_from(manifest, paths, DEFAULT_FIELDS[kind]):
                files = checksums_of([str(folder / name) for name in manifest.file_sizes()])
                require_intact(folder, manifest, files)
                return folder
    return None


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _input_files(patterns: Sequence[str], out: Path) -> list[str]:
    paths, inside_out = [], f"{os.path.realpath(out)}/"
    for pattern in map(_absolute, patterns):
        found = [p for p in glob_paths(pattern) if os.path.isfile(p)]
        found = [p for p in found if not os.path.realpath(p).startswith(inside_out)]
        if not found and pattern.startswith(f"{out}/"):
            raise InputError(f"{pattern} is inside --out. Give --out a folder of its own.")
        # A shell expands a glob into names, and one empty file among them is no mistake.
        if not found or len(patterns) == 1:
            require_files(pattern, found)
        paths += found
    return list(dict.fromkeys(paths))


def _tools(
    tokenizer: Tokenizer, kind: str, field: str | None
) -> tuple[ChunkReader, ChunkTokenizer, PreparedManifest]:
    is_verbatim, has_only_records = (
        isinstance(tokenizer, ByteTokenizer),
        bool(field) or kind == "chat",
    )
    reader = ChunkReader(kind, field or DEFAULT_FIELDS[kind], is_verbatim, has_only_records)
    encoder = ChunkTokenizer(tokenizer, kind, field)
    identity = tokenizer.fingerprint(kind)
    blank = PreparedManifest(
        kind=kind,
        tokenizer=identity,
        dtype=encoder.dtype,
        shard_tokens=SHARD_TOKENS,
        checks_whole_inputs=True,
    )
    return reader, encoder, blank


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """A POSIX lock holds across NFS, ends with its process, and is not inherited by workers."""
    with error_context("--out"):
        folder.mkdir(parents=True, exist_ok=True)
        # The lock file comes first, so a folder that has it and no manifest is a stillborn one.
        if os.listdir(folder) and not (is_prepared(folder) or (folder / _LOCK).exists()):
            raise InputError(f"{folder} holds other files. Name a new or empty folder.")
        lock = open(folder / _LOCK, "ab")  # noqa: SIM115
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"Another `data prepare` is writing {folder}. Wait for it, or end it."
                ) from None
            raise InputError(
                f"--out: cannot lock {folder}: {error.strerror}. Use a file system with locks."
            ) from None
        yield


def _begin(folder: Path, blank: PreparedManifest, tokenizer: Tokenizer) -> PreparedManifest:
    manifest = PreparedManifest.read(folder) if is_prepared(folder) else blank
    # Release 0.2.0 read conversations in another way, and one folder must not hold both kinds.
    is_outdated = manifest.kind == blank.kind == "chat" and not manifest.checks_whole_inputs
    if not manifest.tokens or (is_outdated and not manifest.finished):
        shutil.rmtree(folder / TOKENIZER_DIR, ignore_errors=True)
        tokenizer.save(folder / TOKENIZER_DIR)
        blank.write(folder)
        return blank
    if (manifest.kind, manifest.tokenizer) != (blank.kind, blank.tokenizer):
        other = "another tokenizer" + " or chat template" * (blank.kind == "chat")
        if manifest.kind != blank.kind:
            other = f"--format {manifest.kind}"
        raise InputError(
            f"{folder} was begun with {other}. Give the same, remove it, or choose another --out."
        )
    return manifest


def _fill(
    writer: ShardWriter,
    chunks: Iterable[InputChunk],
    encoder: ChunkTokenizer,
    workers: int | None,
    total_bytes: int,
    skip_bad: bool,
) -> None:
    workers, due = workers or len(os.sched_getaffinity(0)), 0.0
    with tokenize_in_pool(chunks, encoder, workers) as results, show_progress(total_bytes) as show:
        for fed, encoded in results:
            if not skip_bad:
                _refuse_bad_records(encoded)
            for problem in encoded.problems[
                : max(_PROBLEMS_SHOWN - writer.manifest.bad_records, 0)
            ]:
                print(f"skipped {problem}", file=sys.stderr)
            writer.append(encoded, fed)
            if time.monotonic() >= due:
                writer.commit()
                due = time.monotonic() + COMMIT_SECONDS
            show(fed.input_bytes, writer.manifest.tokens)


def _refuse_bad_records(encoded: TokenizedChunk) -> None:
    if encoded.problems:
        raise InputError(f"{encoded.problems[0]} `data prepare --skip-bad` skips such records.")


def _finish(writer: ShardWriter, paths: list[str]) -> PreparedManifest:
    if not writer.manifest.tokens:
        others = " and the files after it hold" if paths[1:] else " holds"
        only = f", only {skipped}" if (skipped := writer.manifest.skipped) else ""
        raise InputError(f"{paths[0]}{others} no text{only}. Check the input.")
    writer.commit(finished=True)
    return writer.manifest
