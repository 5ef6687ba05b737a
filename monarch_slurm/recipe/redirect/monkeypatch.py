"""Replaces a function of the standard library in this process."""

import functools
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any


class _Replacement:
    """Like a built-in function, it does not become a method in a class, and is pickled by name."""

    def __init__(self, name: str, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._name, self._call = name, functools.partial(call, original)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def replace_function(module: ModuleType, name: str, call: Callable[..., Any]) -> None:
    """`call` gets the original function, and then the caller's arguments."""
    setattr(module, name, _Replacement(f"{module.__name__}:{name}", getattr(module, name), call))


def replace_method(owner: type, name: str, call: Callable[..., Any]) -> None:
    """`call` gets the original method, the instance, and then the caller's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return call(original, *arguments, **options)

    setattr(owner, name, method)
