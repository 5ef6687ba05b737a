"""Makes a run read the user's code and configuration from the copy that its launch froze.

`launch/freeze.py` makes the copy, and `launch/source_files.py` chooses what goes into it.

Only the content of files comes from the copy. `__file__`, `sys.path[0]` and the working directory
stay the user's, so code finds its data, and leaves its output, where it always did. Running in a
copy of the tree would move that output, and would not freeze a file that is named by its full path.

`files`, `hooks` and `import_hooks` are also loaded into every `python` that the user's code starts,
which may be of another environment. So they import only the standard library and each other.

This module finds a run's frozen copy, and makes a process adopt it.
"""

import os
import sys
from pathlib import Path
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.frozen_code.files import FrozenFiles
from monarch_slurm.frozen_code.hooks import adopt, with_frozen_code
from monarch_slurm.rundir import RunDir, read_json


class FrozenCode(FrozenFiles):
    """The frozen copy of one launch of a run."""

    @classmethod
    def of(cls, rundir: RunDir) -> "FrozenCode | None":
        """Returns the copy of the latest launch, or None if that froze nothing."""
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
        """Serves all later imports and reads of this process from the copy."""
        adopt(self)

    def adopt_with_children(self) -> None:
        """Adopts the copy here, and in the actors and Python processes that this one starts."""
        self.adopt()
        os.environ.update(with_frozen_code(os.environ, self))
        if (entry := _FrozenCodePathEntry(self.folder / "adopted")) not in sys.path:
            sys.path.append(entry)


def pointer_of(rundir: RunDir) -> Path:
    """Returns the file that names the run's current copy."""
    return rundir.code / "current.json"


def adopt_frozen_code(directory: str | None) -> None:
    """Makes this worker adopt the frozen copy of the run in `directory`, if there is one."""
    if directory and (code := FrozenCode.of(RunDir(directory))):
        code.adopt_with_children()


def _lost(rundir: RunDir, problem: str) -> InputError:
    return InputError(
        f"The run's frozen code is damaged: {problem}. Restore it, or take the live code with "
        f"`monarch-slurm resume {rundir} --new-code`."
    )


class _FrozenCodePathEntry(str):
    """An entry of `sys.path` that makes the process that unpickles it adopt the frozen copy.

    `sys.path` is pickled for an actor's proc before that imports anything.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt_when_unpickled, (str(self),)


def _adopt_when_unpickled(entry: str) -> _FrozenCodePathEntry:
    FrozenCode(Path(entry).parent).adopt_with_children()
    return _FrozenCodePathEntry(entry)
