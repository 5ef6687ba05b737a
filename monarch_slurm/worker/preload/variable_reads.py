"""Notes which environment variables an import reads through `os.environ`."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from monarch_slurm.worker.preload.record import ANY_VARIABLE, CHANGING_VARIABLES


@contextlib.contextmanager
def noting_reads(read: set[str]) -> Iterator[None]:
    """Add the changing variables that the block asks for by name, and `ANY_VARIABLE` for others.

    Packages such as tqdm and fsspec go through all variables to find their own. That counts as
    reading a changing variable only if its value is still referenced after the block.
    """
    kind: Any = type(os.environ)
    plain_get, plain_iter = kind.__getitem__, kind.__iter__
    listed: deque[Any] = deque()
    copied: list[tuple[str, object]] = []

    def iterate(environ: Any) -> Iterator[Any]:
        read.add(ANY_VARIABLE)
        listed.clear()
        for name in plain_iter(environ):
            listed.append(name)
            yield name

    def get(environ: Any, name: Any) -> Any:
        caller = sys._getframe().f_back
        is_next_listed = bool(listed) and listed.popleft() == name
        is_existence_test = caller is not None and caller.f_code.co_name == "__contains__"
        text = os.fsdecode(name) if isinstance(name, bytes) else name
        if text not in CHANGING_VARIABLES or is_existence_test:  # The changing ones always exist.
            read.add(ANY_VARIABLE)
        elif not is_next_listed:
            read.add(text)
        elif isinstance(value := plain_get(environ, name), str) and len(value) > 1:
            copied.append((text, value))  # A longer string is a new object each time.
            return value
        return plain_get(environ, name)

    kind.__getitem__, kind.__iter__ = get, iterate
    try:
        yield
    finally:
        kind.__getitem__, kind.__iter__ = plain_get, plain_iter
    copied.append(("", object()))  # Nothing else refers to this one.
    counts = [sys.getrefcount(pair[1]) for pair in copied]
    read.update(pair[0] for pair, count in zip(copied, counts, strict=True) if count > counts[-1])
