"""Makes large imports quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """Keeps the garbage collector off what is made inside, then and later.

    It would scan torch's objects many times as they are imported, and copy their pages in a fork.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
