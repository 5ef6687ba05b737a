"""How a profile is asked for through the run directory, and where its traces go."""

from dataclasses import asdict, dataclass
from pathlib import Path

from monarch_slurm.rundir import RunDir, exists_uncached, known_fields, read_json, write_json

NO_TRACE = "No trace was written: "
"""The prefix of the line in a rank's log that says why the rank wrote no trace."""


@dataclass(frozen=True)
class ProfileRequest:
    """Which ranks are to trace how many steps."""

    folder: str
    """The folder's name under `profiles`. The login node may mount the run at another path."""
    steps: int
    ranks: list[int]

    def trace_of(self, rank: int, rundir: RunDir) -> Path:
        return rundir.profiles / self.folder / f"rank-{rank}.pt.trace.json"

    def failure_of(self, rank: int, rundir: RunDir) -> Path:
        """The file in which a rank that writes no trace leaves the reason, as UTF-8 text."""
        return rundir.profiles / self.folder / f".rank-{rank}.failure"


class ProfileSlot:
    """The files of one profile request. They are per generation, so no later one repeats it."""

    def __init__(self, rundir: RunDir, generation: int) -> None:
        self._asked = rundir.control / f"profile-{generation}.json"
        self._taken = rundir.control / f"profiling-{generation}.json"

    def ask(self, request: ProfileRequest) -> None:
        write_json(self._asked, asdict(request))

    def is_waiting(self) -> bool:
        return exists_uncached(self._asked)

    def is_open(self) -> bool:
        """True if a request is waiting or being served. Checking in that order cannot miss one."""
        return self.is_waiting() or exists_uncached(self._taken)

    def withdraw(self) -> None:
        self._asked.unlink(missing_ok=True)

    def take(self) -> ProfileRequest:
        """Mark the waiting request as being served, and return it."""
        self._asked.rename(self._taken)
        found = ProfileRequest(**known_fields(ProfileRequest, read_json(self._taken)))
        return ProfileRequest(Path(found.folder).name, int(found.steps), [*map(int, found.ranks)])

    def close(self) -> None:
        self._taken.unlink(missing_ok=True)
