"""Keeps what torch.compile made in the run directory. Its own cache is on a node's local disk."""

import contextlib
from pathlib import Path

import torch

from monarch_slurm import compat
from monarch_slurm.rundir import replace_file

_MOST_SHAPES = 64


def limit_recompiling() -> None:
    """For this thread. Past the limit torch would run eagerly, so rounding would follow history."""
    compat.fail_after_recompiles(_MOST_SHAPES)


def load_compile_cache(path: Path) -> None:
    """Entries are found by a hash of code, shapes and versions, so stale ones are harmless."""
    try:
        torch.compiler.load_cache_artifacts(path.read_bytes())
    except FileNotFoundError:
        pass
    except Exception as error:
        print(f"Compiling anew, as {path} cannot be used: {error!r}")


def save_compile_cache(path: Path) -> None:
    if made := torch.compiler.save_cache_artifacts():
        with contextlib.suppress(OSError):
            replace_file(path, made[0], durable=False)
