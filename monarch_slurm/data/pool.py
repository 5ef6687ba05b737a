"""Encodes chunks in several processes, and returns them in order."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from monarch_slurm.data.chunks import Chunk
from monarch_slurm.data.encoding import ChunkTokenizer, TokenizedChunk
from monarch_slurm.data.feed import InputChunk
from monarch_slurm.errors import MonarchSlurmError

_AHEAD = 4
"""Chunks under way for each worker. This bounds the memory."""

_encoder: ChunkTokenizer


@contextlib.contextmanager
def tokenize_in_pool(
    feed: Iterable[InputChunk], encoder: ChunkTokenizer, workers: int
) -> Iterator[Iterator[tuple[InputChunk, TokenizedChunk]]]:
    # Forked workers start at once, and share the pages of the loaded tokenizer.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _init_worker, (encoder,)
    )
    try:
        pool.submit(int).result()  # forks them all, before reading Parquet starts threads
        yield _in_order(pool, feed, workers * _AHEAD)
    except BrokenProcessPool:
        raise MonarchSlurmError(
            "A worker was killed, perhaps for its memory. "
            "Run the same command with fewer --workers to resume."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(
    pool: ProcessPoolExecutor, feed: Iterable[InputChunk], most: int
) -> Iterator[tuple[InputChunk, TokenizedChunk]]:
    waiting: deque[tuple[InputChunk, Future[TokenizedChunk]]] = deque()

    def oldest() -> tuple[InputChunk, TokenizedChunk]:
        fed, future = waiting.popleft()
        return fed, future.result()

    for fed in feed:
        waiting.append((fed, pool.submit(_encode, fed.chunk)))
        if len(waiting) >= most:
            yield oldest()
    while waiting:
        yield oldest()


def _init_worker(encoder: ChunkTokenizer) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _encode(chunk: Chunk) -> TokenizedChunk:
    return _encoder.encode(chunk)
