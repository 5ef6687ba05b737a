"""Makes large imports quicker, and safe for the threads of a proc to start at the same time."""

import builtins
import contextlib
import gc
from collections.abc import Iterator
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Keeps the garbage collector off what is made inside, then and later.

    It would scan torch's objects many times as they are imported, and copy their pages in a fork.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_packages_before_their_modules() -> None:
    """From now on, `import torch.nn` waits until another thread has finished importing `torch`.

    Python locks the module first and its package second, and does not wait for a package that is
    half imported. Two threads that enter torch by different modules therefore make its import
    fail, and the next attempt aborts the process.
    """
    plain_import = builtins.__import__

    def ordered_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package, dot, _ = name.partition(".")
        if package and dot and not level:
            plain_import(package)
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = ordered_import
