"""Tokenizes files into a prepared folder: `data prepare`, and small files at launch."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from monarch_slurm.data.chunks import Reader
from monarch_slurm.data.encoding import Encoder
from monarch_slurm.data.feed import Fed, feed
from monarch_slurm.data.paths import blaming, matches, require_files
from monarch_slurm.data.pool import encoding_in_pool
from monarch_slurm.data.prepared import TOKENIZER, Manifest, finished_manifest, is_prepared
from monarch_slurm.data.progress import progress
from monarch_slurm.data.shards import ShardWriter
from monarch_slurm.data.vocabulary import ByteTokenizer, Tokenizer, find_tokenizer
from monarch_slurm.errors import InputError

SHARD_TOKENS = 2**30
COMMIT_SECONDS = 2.0

_FIELDS = {"text": "text", "chat": "messages"}
_LOCK = ".prepare.lock"


def prepare_folder(
    patterns: Sequence[str],
    out: str,
    tokenizer_name: str,
    *,
    kind: str = "text",
    field: str | None = None,
    workers: int | None = None,
) -> Manifest:
    """Starts or resumes. The folder's bytes depend neither on `workers` nor on interruptions."""
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, and is {workers}.")
    folder = Path(_absolute(out))
    with blaming("INPUT"):
        paths = _input_files(patterns, folder)
    tokenizer = find_tokenizer("--tokenizer", tokenizer_name)
    reader, encoder, blank = _tools(tokenizer, kind, field)
    with blaming("INPUT"):
        for path in paths:
            reader.require_readable(path)
    with _claimed(folder):
        manifest = _begin(folder, blank, tokenizer)
        chunks = feed(paths, reader, manifest.position)
        if manifest.finished:
            if any(chunks):
                raise InputError(f"{folder} is finished, from fewer files. Choose another --out.")
            return finished_manifest(folder)
        writer = ShardWriter(folder, manifest)
        writer.rewind()
        total_bytes = sum(map(os.path.getsize, paths))
        _fill(writer, chunks, encoder, workers or len(os.sched_getaffinity(0)), total_bytes)
        return _finish(writer, paths)


def prepare_small(
    paths: list[str], parent: Path, tokenizer: Tokenizer, kind: str
) -> tuple[Path, Manifest]:
    """In this process, which may have threads, and into a folder named by its content."""
    reader, encoder, blank = _tools(tokenizer, kind, None)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as aside:
        draft = Path(aside, "draft")
        draft.mkdir()
        writer = ShardWriter(draft, blank)
        for fed in feed(paths, reader, blank.position):
            writer.append(encoder.encode(fed.chunk), fed.position)
        manifest = _finish(writer, paths)
        folder = parent / hashlib.sha256(manifest.content).hexdigest()[:16]
        if not folder.exists():
            draft.rename(folder)
    return folder, manifest


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _input_files(patterns: Sequence[str], out: Path) -> list[str]:
    paths = []
    for pattern in map(_absolute, patterns):
        found = [p for p in matches(pattern) if os.path.isfile(p) and not p.startswith(f"{out}/")]
        if not found and pattern.startswith(f"{out}/"):
            raise InputError(f"{pattern} is inside --out. Give --out a folder of its own.")
        # A shell expands a glob into names, and one empty file among them is no mistake.
        if not found or len(patterns) == 1:
            require_files(pattern, found)
        paths += found
    return list(dict.fromkeys(paths))


def _tools(tokenizer: Tokenizer, kind: str, field: str | None) -> tuple[Reader, Encoder, Manifest]:
    is_verbatim, has_only_records = (
        isinstance(tokenizer, ByteTokenizer),
        bool(field) or kind == "chat",
    )
    reader = Reader(kind, field or _FIELDS[kind], is_verbatim, has_only_records)
    encoder = Encoder(tokenizer, kind, field)
    identity = tokenizer.fingerprint(kind)
    blank = Manifest(kind=kind, tokenizer=identity, dtype=encoder.dtype, shard_tokens=SHARD_TOKENS)
    return reader, encoder, blank


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """A POSIX lock holds across NFS, ends with its process, and is not inherited by workers."""
    with blaming("--out"):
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


def _begin(folder: Path, blank: Manifest, tokenizer: Tokenizer) -> Manifest:
    manifest = Manifest.read(folder) if is_prepared(folder) else blank
    if not manifest.tokens:
        shutil.rmtree(folder / TOKENIZER, ignore_errors=True)
        tokenizer.save(folder / TOKENIZER)
        blank.write(folder)
        return blank
    if (manifest.kind, manifest.tokenizer) != (blank.kind, blank.tokenizer):
        other = "another tokenizer" if manifest.kind == blank.kind else f"--format {manifest.kind}"
        raise InputError(
            f"{folder} was begun with {other}. Give the same, remove it, or choose another --out."
        )
    return manifest


def _fill(
    writer: ShardWriter, chunks: Iterable[Fed], encoder: Encoder, workers: int, total_bytes: int
) -> None:
    due = 0.0
    with encoding_in_pool(chunks, encoder, workers) as results, progress(total_bytes) as show:
        for fed, encoded in results:
            writer.append(encoded, fed.position)
            if time.monotonic() >= due:
                writer.commit()
                due = time.monotonic() + COMMIT_SECONDS
            show(fed.input_bytes, writer.manifest.tokens)


def _finish(writer: ShardWriter, paths: list[str]) -> Manifest:
    if not writer.manifest.tokens:
        others = " and the files after it hold" if paths[1:] else " holds"
        raise InputError(f"{paths[0]}{others} no text. Check the input.")
    writer.commit(finished=True)
    return writer.manifest
