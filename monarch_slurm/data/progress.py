"""Shows how far a preparation is: a bar on a terminal, and plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from tqdm import tqdm

_LINE_SECONDS = 30.0


@contextlib.contextmanager
def progress(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the input bytes and the tokens done so far."""
    bar: tqdm[NoReturn] | None = None
    due = 0.0

    def show(done_bytes: int, tokens: int) -> None:
        nonlocal bar, due
        if sys.stderr.isatty():
            if bar is None:  # what an earlier run did must not count towards the rate
                bar = tqdm(total=total_bytes, initial=done_bytes, unit="B", unit_scale=True)
            bar.set_postfix_str(f"{tokens:,} tokens", refresh=False)
            bar.update(done_bytes - bar.n)
        elif time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            share = 100 * done_bytes // max(total_bytes, 1)
            print(f"{share}% of the input read, {tokens:,} tokens", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        if bar is not None:
            bar.close()
