"""The versions of Python and of the installed packages, and how they differ from earlier ones."""

import contextlib
import os
import platform
import re
import sys

_METADATA = re.compile(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info")
_NAMED = 8


def installed_packages() -> dict[str, str]:
    """From the names of folders: to open every package's metadata is slow on a shared disk."""
    versions = {"python": platform.python_version()}
    for folder in sys.path:
        with contextlib.suppress(OSError):
            for match in filter(None, map(_METADATA.fullmatch, os.listdir(folder))):
                versions.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    return dict(sorted(versions.items()))


def describe_package_changes(recorded: dict[str, str]) -> str | None:
    """A package that has only been added is no change."""
    now = installed_packages()
    changes = [
        f"{name} was {version} and is {now.get(name, 'gone')}"
        for name, version in recorded.items()
        if now.get(name) != version
    ]
    return f"the packages are not those recorded: {some_of(changes)}." if changes else None


def some_of(items: list[str]) -> str:
    rest = f", and {len(items) - _NAMED} more" if items[_NAMED:] else ""
    return ", ".join(items[:_NAMED]) + rest
