"""A run's frozen copy of the user's code and configuration, and how a process adopts it."""

import os
import sys
from pathlib import Path
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.frozen_code.files import FrozenFiles
from monarch_slurm.frozen_code.hooks import adopt, with_frozen_code
from monarch_slurm.rundir import RunDir, read_json


class FrozenCode(FrozenFiles):
    @classmethod
    def of(cls, rundir: RunDir) -> "FrozenCode | None":
        """That of the latest launch. None if it froze nothing."""
        try:
            name = read_json(pointer_of(rundir))["copy"]
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError) as error:
            raise _lost(rundir, f"{pointer_of(rundir)} cannot be read ({error})") from None
        if name and not (rundir.code / name).is_dir():
            raise _lost(rundir, f"{rundir.code / name} is gone")
        return cls(rundir.code / name) if name else None

    def adopt(self) -> None:
        """For all later imports and reads of this process."""
        adopt(self)

    def adopt_with_children(self) -> None:
        """And for the actors and the Python processes that it starts."""
        adopt(self)
        os.environ.update(with_frozen_code(os.environ, self))
        if (entry := _FrozenCodePathEntry(self.folder / "adopted")) not in sys.path:
            sys.path.append(entry)


def pointer_of(rundir: RunDir) -> Path:
    return rundir.code / "current.json"


def adopt_frozen_code(directory: str | None) -> None:
    """In a worker."""
    if directory and (code := FrozenCode.of(RunDir(directory))):
        code.adopt_with_children()


def _lost(rundir: RunDir, problem: str) -> InputError:
    return InputError(
        f"The run's frozen code is damaged: {problem}. Restore it, or take the live code with "
        f"`monarch-slurm resume {rundir} --new-code`."
    )


class _FrozenCodePathEntry(str):
    """An entry of `sys.path` that puts the frozen copy in force in the process that unpickles it.

    `sys.path` is pickled for an actor's proc before that imports anything.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt_when_unpickled, (str(self),)


def _adopt_when_unpickled(entry: str) -> _FrozenCodePathEntry:
    FrozenCode(Path(entry).parent).adopt_with_children()
    return _FrozenCodePathEntry(entry)
