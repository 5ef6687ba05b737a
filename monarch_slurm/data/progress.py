"""Shows how far a preparation is: a bar on a terminal, and plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_LOG_EVERY_SECONDS = 30.0
_REDRAW_EVERY_SECONDS = 0.1


@contextlib.contextmanager
def show_progress(total_bytes: int) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the number of input bytes and of tokens done so far."""
    from rich import console
    from rich import progress as rich

    is_terminal, due = sys.stderr.isatty(), 0.0
    columns = [rich.BarColumn(), rich.DownloadColumn(), rich.TransferSpeedColumn()]
    bar = rich.Progress(
        *columns,
        rich.TimeRemainingColumn(),
        "{task.description}",
        console=console.Console(stderr=True, soft_wrap=True),
        auto_refresh=False,
        redirect_stdout=False,
    )
    task = bar.add_task("", total=total_bytes)

    def show(done_bytes: int, tokens: int) -> None:
        nonlocal due
        bar.update(task, completed=done_bytes, description=f"{tokens:,} tokens")
        if time.monotonic() < due:
            return
        due = time.monotonic() + (_REDRAW_EVERY_SECONDS if is_terminal else _LOG_EVERY_SECONDS)
        if is_terminal:
            bar.refresh()
        else:
            share = 100 * done_bytes // max(total_bytes, 1)
            print(f"{share}% of the input read, {tokens:,} tokens", file=sys.stderr, flush=True)

    with bar if is_terminal else contextlib.nullcontext():
        yield show
