"""Tokenizes files into a prepared folder, for `data prepare` and for small files at launch.

This process reads chunks and writes shards, while a pool of processes tokenizes. The manifest is
committed every few seconds, and an interrupted preparation resumes from it.
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from monarch_slurm.data import readers, token_files
from monarch_slurm.data.checksums import digest_of
from monarch_slurm.data.formats import decompressed, format_of
from monarch_slurm.data.paths import (
    error_context,
    excerpts,
    file_identity,
    glob_paths,
    require_files,
    unique_files,
)
from monarch_slurm.data.readers import DEFAULT_FIELDS, Chunk, ChunkReader
from monarch_slurm.data.token_files import (
    TOKENIZER_DIR,
    InputPosition,
    PreparedManifest,
    input_line,
    is_prepared,
    split_range,
)
from monarch_slurm.data.tokenize import ChunkTokenizer, TokenizedChunk
from monarch_slurm.data.tokenizer import (
    ByteTokenizer,
    Tokenizer,
    find_tokenizer,
    has_other_tool_template,
)
from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.recipe.validate import absolute_path
from monarch_slurm.rundir import sync_directory

_HEAD_BYTES = 2**16
_CHANGED = (
    "the folder was begun with other input files or another --field, or a file has changed. "
    "Give the same ones in the same order, remove the folder, or choose another --out."
)


class InputChunk(NamedTuple):
    """A chunk of input, with the bookkeeping to record once its tokens are written."""

    chunk: Chunk
    position: InputPosition
    """Where the preparation stands after this chunk."""
    input_bytes: int
    """How many bytes of all the files have been read by then."""
    input_line: bytes = b""
    """For a file's last chunk, the file's line in `inputs.txt`."""
    is_copy: bool = False
    """True if a file was left out because an earlier one has the same content."""


def read_chunks(
    paths: list[str], reader: ChunkReader, manifest: PreparedManifest
) -> Iterator[InputChunk]:
    """Yields the chunks that the manifest does not cover yet.

    If the input that it does cover has changed, this raises InputError before it yields anything.
    """
    done, bytes_before = manifest.position, 0
    position = InputPosition(crc=zlib.crc32(reader.field.encode()))
    is_skipping = done != InputPosition()
    for path, is_copy in _with_copies_marked(paths, manifest):
        for item in _file_chunks(path, reader, position, manifest, is_copy):
            position = item.position
            if not is_skipping:
                yield item._replace(input_bytes=bytes_before + item.input_bytes)
            elif (position.files, position.chunks) >= (done.files, done.chunks):
                if position != done:
                    raise InputError(_CHANGED)
                is_skipping = False
        bytes_before += os.path.getsize(path)
    if is_skipping:
        raise InputError(_CHANGED)


def was_made_from(manifest: PreparedManifest, paths: list[str], field: str) -> bool:
    """True if a finished folder was prepared from files with the content that these have now."""
    crc = zlib.crc32(field.encode())
    for path in paths:
        crc, _ = _with_file(crc, path, manifest)
    return manifest.position == InputPosition(len(paths), 0, crc)


def _with_copies_marked(paths: list[str], manifest: PreparedManifest) -> Iterator[tuple[str, bool]]:
    """Yields each path, and whether it is an unread duplicate of an earlier file.

    Content is compared after decompression. Only files that start alike are hashed in full.
    """
    by_start: dict[bytes, list[str]] = {}
    content, empty = cache(_hash), hashlib.sha256().digest()
    for number, path in enumerate(paths):
        start = _hash(path, _HEAD_BYTES)
        alike = by_start.setdefault(start, [])
        may_skip = manifest.checks_whole_inputs and number >= manifest.position.files
        yield path, may_skip and start != empty and any(content(p) == content(path) for p in alike)
        alike.append(path)


def _hash(path: str, size: int | None = None) -> bytes:
    with open(path, "rb") as file, decompressed(path, file) as stream:
        if size:
            return hashlib.sha256(stream.read(size)).digest()
        return hashlib.file_digest(stream, "sha256").digest()


def _file_chunks(
    path: str, reader: ChunkReader, start: InputPosition, manifest: PreparedManifest, is_copy: bool
) -> Iterator[InputChunk]:
    """Yields a file's chunks, and then an empty one that marks the file as finished."""
    # The CRC covers only the chunks read so far, so the user may fix a later record and resume.
    crc, is_done = start.crc, start.files < manifest.position.files
    version = file_identity(path)
    with open(path, "rb") as file:
        for count, chunk in enumerate(() if is_done or is_copy else reader.chunks(path, file), 1):
            items = chunk if isinstance(chunk, readers.Passage) else chunk.items
            # Records may hold invalid bytes, as surrogates.
            crc = zlib.crc32("".join(map(str, items)).encode(errors="surrogatepass"), crc)
            yield InputChunk(chunk, InputPosition(start.files, count, crc), file.tell())
    crc, digest = _with_file(start.crc, path, manifest)
    if file_identity(path) != version:
        raise InputError(f"{path} changed while it was read. Wait until it is written in full.")
    # The digest includes the field, since two columns of one file are not duplicate data.
    if digest and reader.field not in readers.DEFAULT_FIELDS.values():
        digest = hashlib.sha256(f"{digest} {reader.field}".encode()).hexdigest()[: len(digest)]
    nothing, size = readers.Records(path, "line", 0, []), os.path.getsize(path)
    line = input_line(digest, size) if digest else b""
    yield InputChunk(nothing, InputPosition(start.files + 1, 0, crc), size, line, is_copy)


def _with_file(crc: int, path: str, manifest: PreparedManifest) -> tuple[int, str | None]:
    """Returns the checksum of the input so far and, if the file was read in full, its digest."""
    if manifest.checks_whole_inputs:
        digest = digest_of(path)
        return zlib.crc32(digest.encode(), crc), digest
    for excerpt in excerpts(path):
        crc = zlib.crc32(excerpt, crc)
    return crc, None


SHARD_TOKENS = 2**30
COMMIT_SECONDS = 2.0

_LOG_EVERY_SECONDS = 30.0
_PROBLEMS_SHOWN = 10
_CHUNKS_PER_WORKER = 4
"""How many chunks may be in flight for each worker. This bounds the memory."""
_LOCK = ".prepare.lock"

_worker_encoder: ChunkTokenizer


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
    """Runs or resumes `data prepare`. Neither `workers` nor interruptions change the result."""
    if workers is not None and workers < 1:
        raise InputError(f"--workers must be at least 1, and is {workers}.")
    folder = Path(absolute_path(out))
    with error_context("INPUT"):
        paths = _input_files(patterns, folder)
    tokenizer = find_tokenizer("--tokenizer", tokenizer_name, chat_template)
    reader, encoder, blank = _set_up(tokenizer, kind, field)
    with error_context("INPUT"):
        for path in paths:
            format_of(path, reader.has_only_records)
    with _locked(folder):
        manifest = _begin(folder, blank, tokenizer)
        if manifest.checks_whole_inputs:  # A folder begun by release 0.2.0 keeps its duplicates.
            paths = unique_files(paths)
        chunks = read_chunks(paths, reader, manifest)
        if manifest.finished:
            if any(chunks):
                raise InputError(f"{folder} is finished, from fewer files. Choose another --out.")
        else:
            writer, due = ShardWriter(folder, manifest, skip_bad), 0.0
            writer.rewind()
            total_bytes = sum(map(os.path.getsize, paths))
            with _tokenized(chunks, encoder, workers) as results, _progress(total_bytes) as show:
                for item, encoded in results:
                    writer.append(item, encoded)
                    if time.monotonic() >= due:
                        writer.commit()
                        due = time.monotonic() + COMMIT_SECONDS
                    show(item.input_bytes, writer.manifest.tokens)
            writer.finish(paths)
        # Verifying the folder also caches its checksums, so the first launch need not compute them.
        return token_files.verified_manifest(folder)


def prepare_small(
    paths: list[str], parent: Path, tokenizer: Tokenizer, kind: str
) -> tuple[Path, PreparedManifest]:
    """Tokenizes small files at launch, into a folder under `parent` named by its content.

    It forks no workers, because the launching process may have threads.
    """
    reader, encoder, blank = _set_up(tokenizer, kind, None)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as aside:
        draft = Path(aside, "draft")
        draft.mkdir()
        writer = ShardWriter(draft, blank)
        for item in read_chunks(paths, reader, blank):
            writer.append(item, encoder.encode(item.chunk))
        writer.finish(paths)
        folder = parent / hashlib.sha256(writer.manifest.content).hexdigest()[:16]
        if not folder.exists():
            draft.rename(folder)
    return folder, writer.manifest


def prepared_before(
    paths: list[str], folders: Iterable[Path], tokenizer: Tokenizer, kind: str
) -> Path | None:
    """Returns the folder that `prepare_small` made from these inputs, if there is an intact one."""
    for folder in folders:
        with contextlib.suppress(InputError, OSError):
            manifest = token_files.finished_manifest(folder)
            is_alike = (manifest.kind, manifest.tokenizer) == (kind, tokenizer.fingerprint(kind))
            if is_alike and was_made_from(manifest, paths, DEFAULT_FIELDS[kind]):
                token_files.verified_manifest(folder)
                return folder
    return None


def _input_files(patterns: Sequence[str], out: Path) -> list[str]:
    paths, inside_out = [], f"{os.path.realpath(out)}/"
    for pattern in map(absolute_path, patterns):
        found = [p for p in glob_paths(pattern) if os.path.isfile(p)]
        found = [p for p in found if not os.path.realpath(p).startswith(inside_out)]
        if not found and pattern.startswith(f"{out}/"):
            raise InputError(f"{pattern} is inside --out. Give --out a folder of its own.")
        # Several names may come from a shell's glob, so an empty file among them is allowed.
        if not found or len(patterns) == 1:
            require_files(pattern, found)
        paths += found
    return list(dict.fromkeys(paths))


def _set_up(
    tokenizer: Tokenizer, kind: str, field: str | None
) -> tuple[ChunkReader, ChunkTokenizer, PreparedManifest]:
    """Returns a reader, a tokenizer for its chunks, and the manifest of an empty folder."""
    encoder = ChunkTokenizer(tokenizer, kind, field)
    blank = PreparedManifest(
        kind=kind,
        tokenizer=tokenizer.fingerprint(kind),
        dtype=encoder.dtype,
        shard_tokens=SHARD_TOKENS,
        checks_whole_inputs=True,
    )
    return ChunkReader(kind, field, isinstance(tokenizer, ByteTokenizer)), encoder, blank


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Takes a POSIX lock, which works over NFS, ends with its process and is not held by forks."""
    with error_context("--out"):
        folder.mkdir(parents=True, exist_ok=True)
        # The lock file is created before the manifest, so either one marks the folder as ours.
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


def rendered_tools_otherwise(
    folder: Path, manifest: PreparedManifest, tokenizer: Tokenizer
) -> bool:
    """True if `data prepare` had another `tool_use` template. Release 0.2.0 used none at all."""
    uses_template = manifest.kind == "chat" and manifest.checks_whole_inputs
    return uses_template and has_other_tool_template(tokenizer, folder / TOKENIZER_DIR)


def _begin(folder: Path, blank: PreparedManifest, tokenizer: Tokenizer) -> PreparedManifest:
    """Returns the manifest to resume from, or starts the folder afresh if it has no tokens yet."""
    manifest = PreparedManifest.read(folder) if is_prepared(folder) else blank
    # Release 0.2.0 read conversations in another way, and one folder must not hold both kinds.
    is_outdated = manifest.kind == blank.kind == "chat" and not manifest.checks_whole_inputs
    if not manifest.tokens or (is_outdated and not manifest.finished):
        shutil.rmtree(folder / TOKENIZER_DIR, ignore_errors=True)
        tokenizer.save(folder / TOKENIZER_DIR)
        blank.write(folder)
        return blank
    is_alike = (manifest.kind, manifest.tokenizer) == (blank.kind, blank.tokenizer)
    if not is_alike or rendered_tools_otherwise(folder, manifest, tokenizer):
        other = "another tokenizer" + (" or chat template" if blank.kind == "chat" else "")
        if manifest.kind != blank.kind:
            other = f"--format {manifest.kind}"
        raise InputError(
            f"{folder} was begun with {other}. Give the same, remove it, or choose another --out."
        )
    return manifest


class ShardWriter:
    """Appends to the files of a prepared folder. The manifest records how much of each is valid."""

    def __init__(self, folder: Path, manifest: PreparedManifest, skip_bad: bool = False) -> None:
        self._skip_bad = skip_bad
        self._folder = folder
        self.manifest = manifest
        self._unsynced: set[Path] = set()

    def rewind(self) -> None:
        """Drops whatever was written after the manifest was last committed."""
        sizes = self.manifest.file_sizes()
        if self.manifest.checks_whole_inputs:
            lines = self.manifest.position.files
            sizes[token_files.INPUTS_FILE] = lines * token_files.INPUT_LINE_BYTES
        for path in [*self._folder.glob("tokens-*"), *self._folder.glob(".*.tmp")]:
            if path.name not in sizes:
                path.unlink()
        for name, size in sizes.items():
            with open(self._folder / name, "ab") as file:
                if file.tell() < size:
                    raise InputError(f"{file.name} has lost data. Remove {self._folder}.")
                file.truncate(size)

    def append(self, item: InputChunk, encoded: TokenizedChunk) -> None:
        """Writes a chunk's tokens. A malformed record raises, or with `skip_bad` is reported."""
        before, tokens = self.manifest, encoded.tokens
        if encoded.problems and not self._skip_bad:
            raise InputError(f"{encoded.problems[0]} `data prepare --skip-bad` skips such records.")
        for problem in encoded.problems[: max(_PROBLEMS_SHOWN - before.bad_records, 0)]:
            print(f"skipped {problem}", file=sys.stderr)
        end, size = before.tokens + len(tokens), before.shard_tokens
        for number, start, stop in split_range(range(0, end + size, size), before.tokens, end):
            self._append(before.shard_name(number), tokens[: stop - start].tobytes())
            tokens = tokens[stop - start :]
        starts = (encoded.starts + before.tokens).astype("<u8").tobytes()
        self._append(token_files.DOCUMENTS_FILE, starts)
        self._append(token_files.INPUTS_FILE, item.input_line)
        self.manifest = replace(
            before,
            position=item.position,
            tokens=end,
            documents=before.documents + len(encoded.starts),
            tokens_crc=zlib.crc32(encoded.tokens.tobytes(), before.tokens_crc),
            documents_crc=zlib.crc32(starts, before.documents_crc),
            empty_records=before.empty_records + encoded.empty_records,
            bad_records=before.bad_records + len(encoded.problems),
            copied_files=before.copied_files + item.is_copy,
        )

    def commit(self, *, finished: bool = False) -> None:
        """Syncs the files to disk, and then writes the manifest that covers them."""
        while self._unsynced:
            with open(self._unsynced.pop(), "ab") as file:
                os.fsync(file.fileno())
        sync_directory(self._folder)
        self.manifest = replace(self.manifest, finished=finished)
        self.manifest.write(self._folder)

    def finish(self, paths: list[str]) -> None:
        if not self.manifest.tokens:
            others = " and the files after it hold" if paths[1:] else " holds"
            only = f", only {self.manifest.skipped}" if self.manifest.skipped else ""
            raise InputError(f"{paths[0]}{others} no text{only}. Check the input.")
        self.commit(finished=True)

    def _append(self, name: str, content: bytes) -> None:
        if content:
            with open(self._folder / name, "ab") as file:
                file.write(content)
            self._unsynced.add(self._folder / name)


@contextlib.contextmanager
def _tokenized(
    items: Iterable[InputChunk], encoder: ChunkTokenizer, workers: int | None
) -> Iterator[Iterator[tuple[InputChunk, TokenizedChunk]]]:
    """Forks the workers, and yields an iterator over each chunk and its tokens, in input order."""
    count = workers or len(os.sched_getaffinity(0))
    # Forked workers start at once, and share the pages of the loaded tokenizer.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _init_worker, (encoder,))

    def in_order() -> Iterator[tuple[InputChunk, TokenizedChunk]]:
        submitted = ((item, pool.submit(_encode, item.chunk)) for item in items)
        waiting = deque(itertools.islice(submitted, count * _CHUNKS_PER_WORKER))
        while waiting:
            item, future = waiting.popleft()
            yield item, future.result()
            waiting.extend(itertools.islice(submitted, 1))

    try:
        pool.submit(int).result()  # Fork all workers now, before reading Parquet starts threads.
        yield in_order()
    except BrokenProcessPool:
        raise MonarchSlurmError(
            "A worker was killed, perhaps for its memory. "
            "Run the same command with fewer --workers to resume."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(encoder: ChunkTokenizer) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _encode(chunk: Chunk) -> TokenizedChunk:
    return _worker_encoder.encode(chunk)


@contextlib.contextmanager
def _progress(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar on a terminal, or lines in a log. Call what it yields with bytes and tokens."""
    from rich import progress as rich
    from rich.console import Console

    is_terminal, due = sys.stderr.isatty(), 0.0
    columns = (rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn())
    stderr = Console(stderr=True, soft_wrap=True)
    bar = rich.Progress(*columns, rich.TimeRemainingColumn(), "{task.description}", console=stderr)
    task = bar.add_task("", total=total_bytes)

    def show(done_bytes: int, tokens: int) -> None:
        nonlocal due
        bar.update(task, completed=done_bytes, description=f"{tokens:,} tokens")
        if not is_terminal and time.monotonic() >= due:
            due = time.monotonic() + _LOG_EVERY_SECONDS
            share = 100 * done_bytes // max(total_bytes, 1)
            print(f"{share}% of the input read, {tokens:,} tokens", file=sys.stderr, flush=True)

    with bar if is_terminal else contextlib.nullcontext():
        yield show
