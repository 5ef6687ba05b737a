"""Our folders in the user's home, which the XDG variables may move elsewhere."""

import os
from pathlib import Path

_DEFAULTS = {"STATE": "~/.local/state", "CACHE": "~/.cache", "CONFIG": "~/.config"}


def user_folder(kind: str) -> Path:
    """Return our folder under `$XDG_<kind>_HOME`, where `kind` is STATE, CACHE or CONFIG.

    As the XDG specification asks, a relative value is ignored. It would name another folder in
    each working directory. A user without a home gets a path that can be neither read nor made.
    """
    named = os.path.expanduser(os.environ.get(f"XDG_{kind}_HOME", ""))
    home = named if os.path.isabs(named) else os.path.expanduser(_DEFAULTS[kind])
    return Path(home if os.path.isabs(home) else os.devnull, "monarch-slurm")
