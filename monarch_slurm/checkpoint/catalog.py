"""The checkpoints of a run directory. One exists from the rename that gives it its final name."""

import contextlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.rundir import RunDir, is_listed, read_json, sync_directory, write_json

_NAME = re.compile(r"step-([0-9]+)-gen-([0-9]+)")
_PARTIAL = ".partial"
_DAMAGED = ".damaged"
_MARK = "milestone.json"


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    generation: int
    path: Path

    @classmethod
    def at(cls, rundir: RunDir, step: int, generation: int) -> "Checkpoint":
        return cls(step, generation, rundir.checkpoints / f"step-{step:08d}-gen-{generation}")

    @property
    def partial(self) -> Path:
        """Where it is written, and where it is taken apart."""
        return self.path.with_suffix(_PARTIAL)

    @property
    def relative_path(self) -> str:
        """From the run directory."""
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def is_marked(self) -> bool:
        """Whether it has been made a milestone, or been released from being one."""
        return is_listed(self.path / _MARK)

    @property
    def is_milestone(self) -> bool:
        try:
            return self.is_marked and bool(read_json(self.path / _MARK)["kept"])
        except (OSError, ValueError, KeyError):
            return True  # in doubt, nothing is deleted

    def mark(self, *, kept: bool) -> None:
        write_json(self.path / _MARK, {"kept": kept})

    def publish(self) -> None:
        sync_directory(self.partial)
        self.partial.rename(self.path)
        sync_directory(self.path.parent)

    def set_aside(self) -> None:
        """Keep a damaged checkpoint for inspection, where it cannot count as one that is kept."""
        self.path.rename(self.path.with_suffix(_DAMAGED))


def list_checkpoints(rundir: RunDir) -> list[Checkpoint]:
    """Oldest first."""
    names = os.listdir(rundir.checkpoints) if rundir.checkpoints.is_dir() else []
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted(Checkpoint(int(m[1]), int(m[2]), rundir.checkpoints / m[0]) for m in matches)


def prune(rundir: RunDir, keep: int, keep_every: int | None = None) -> None:
    """Leaves the milestones, and the newest `keep` of the others."""
    ordinary = []
    for checkpoint in list_checkpoints(rundir):
        if keep_every and checkpoint.step % keep_every == 0 and not checkpoint.is_marked:
            with contextlib.suppress(OSError):  # on a full disk, the next save marks it
                checkpoint.mark(kept=True)
        elif not checkpoint.is_milestone:
            ordinary.append(checkpoint)
    for checkpoint in ordinary[:-keep]:
        if checkpoint.is_milestone:  # since the listing: deleting takes a while
            continue
        checkpoint.path.rename(checkpoint.partial)  # never listed while half deleted
        shutil.rmtree(checkpoint.partial, ignore_errors=True)


def remove_unfinished(rundir: RunDir, up_to_generation: int) -> None:
    for path in rundir.checkpoints.glob(f"*{_PARTIAL}"):
        if (match := _NAME.fullmatch(path.stem)) and int(match[2]) <= up_to_generation:
            shutil.rmtree(path, ignore_errors=True)
