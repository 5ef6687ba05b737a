"""Lists, publishes, verifies and prunes the checkpoints in a run directory.

A checkpoint is committed by renaming its finished folder, so a half-written one is never listed.
"""

import contextlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.checkpoint.manifest import Manifest, Position, find_damage
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.rundir import RunDir, exists_uncached, read_json, sync_directory, write_json

_NAME = re.compile(r"step-([0-9]+)-gen-([0-9]+)")
_PARTIAL = ".partial"
_DAMAGED = ".damaged"
_ABANDONED = ".abandoned"
_REWIND = re.compile(r"rewind-to-([0-9]+)-gen-([0-9]+)\.json")
_MARK = "milestone.json"


@dataclass(frozen=True, order=True)
class Checkpoint:
    """A checkpoint's folder, named for its step and for the generation that saved it."""

    step: int
    generation: int
    path: Path

    @classmethod
    def at(cls, rundir: RunDir, step: int, generation: int) -> "Checkpoint":
        return cls(step, generation, rundir.checkpoints / f"step-{step:08d}-gen-{generation}")

    @property
    def partial(self) -> Path:
        """The folder's name while it is being written or deleted."""
        return self.path.with_suffix(_PARTIAL)

    @property
    def relative_path(self) -> str:
        """Its path from the run directory."""
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def is_marked(self) -> bool:
        """Whether it has been made a milestone, or been released from being one."""
        return exists_uncached(self.path / _MARK)

    @property
    def is_milestone(self) -> bool:
        try:
            return _MARK in os.listdir(self.path) and bool(read_json(self.path / _MARK)["kept"])
        except (OSError, ValueError, KeyError):
            return True  # a checkpoint whose mark cannot be read is never pruned

    def mark(self, *, kept: bool) -> None:
        """Make it a milestone, which is never pruned, or release it from being one."""
        write_json(self.path / _MARK, {"kept": kept})

    def publish(self) -> None:
        """Commit the checkpoint, by giving its finished folder the final name."""
        sync_directory(self.partial)
        self.partial.rename(self.path)
        sync_directory(self.path.parent)

    def set_aside(self) -> None:
        """Keep a damaged checkpoint for inspection, under a name that is not listed."""
        self.path.rename(self.path.with_suffix(_DAMAGED))


@dataclass(frozen=True)
class Rewind:
    """A rewind to `step`. While its file exists, the checkpoints it abandons are not listed."""

    rundir: RunDir
    step: int
    generation: int

    @classmethod
    def unfinished(cls, rundir: RunDir, names: list[str] | None = None) -> "list[Rewind]":
        matches = map(_REWIND.fullmatch, _names(rundir) if names is None else names)
        return [cls(rundir, int(match[1]), int(match[2])) for match in matches if match]

    def begin(self) -> None:
        write_json(self._path, {})
        sync_directory(self._path.parent)

    def abandons(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.step > self.step and checkpoint.generation <= self.generation

    def set_aside(self) -> None:
        for checkpoint in filter(self.abandons, _among(self.rundir, _names(self.rundir))):
            checkpoint.path.rename(checkpoint.path.with_suffix(_ABANDONED))
        sync_directory(self._path.parent)

    def forget(self) -> None:
        self._path.unlink(missing_ok=True)

    @property
    def _path(self) -> Path:
        return self.rundir.checkpoints / f"rewind-to-{self.step}-gen-{self.generation}.json"


def list_checkpoints(rundir: RunDir) -> list[Checkpoint]:
    """The run's committed checkpoints, oldest first."""
    rewinds = Rewind.unfinished(rundir, names := _names(rundir))
    return [found for found in _among(rundir, names) if not any(r.abandons(found) for r in rewinds)]


def _names(rundir: RunDir) -> list[str]:
    return os.listdir(rundir.checkpoints) if rundir.checkpoints.is_dir() else []


def _among(rundir: RunDir, names: list[str]) -> list[Checkpoint]:
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted(Checkpoint(int(m[1]), int(m[2]), rundir.checkpoints / m[0]) for m in matches)


def checkpoint_of(rundir: RunDir, step: int | None) -> Checkpoint:
    """Find the checkpoint of the step that a user asked for, or with None the newest."""
    by_step = {checkpoint.step: checkpoint for checkpoint in list_checkpoints(rundir)}
    if not by_step:
        raise InputError(f"{rundir} has no checkpoint yet. `monarch-slurm stop` saves one.")
    if step is not None and step not in by_step:
        raise InputError(f"Step {step} has no checkpoint. Choose: {', '.join(map(str, by_step))}.")
    return by_step[max(by_step) if step is None else step]


def verify(path: Path) -> None:
    """Check all of a checkpoint's files in this process, and raise CheckpointError on damage."""
    with ThreadPoolExecutor(8) as pool:
        for damage in pool.map(lambda file: find_damage(path, [file]), Manifest.read(path).files):
            if damage:
                raise CheckpointError(str(damage))


def is_checkpoint(path: Path) -> bool:
    """Tell a checkpoint from a run directory, which in a sweep may also be named `step-...`."""
    return path.is_dir() and path.name.startswith("step-") and not RunDir(path).journal.is_dir()


def show_progress_at(rundir: RunDir, position: Position) -> None:
    """Set an idle run's progress. The timestamp is kept, as it is the run's last sign of life."""
    rundir.write_progress(position.as_progress(rundir.read_progress().time))


def prune(rundir: RunDir, keep: int, keep_every: int | None = None) -> None:
    """Delete all checkpoints but the milestones and the newest `keep` of the others."""
    ordinary = []
    for checkpoint in list_checkpoints(rundir):
        if keep_every and checkpoint.step % keep_every == 0 and not checkpoint.is_marked:
            with contextlib.suppress(OSError):  # on a full disk, the next save marks it
                checkpoint.mark(kept=True)
        elif not checkpoint.is_milestone:
            ordinary.append(checkpoint)
    for checkpoint in ordinary[:-keep]:
        if not checkpoint.is_milestone:  # it may have been marked while another was deleted
            remove(checkpoint)


def remove(checkpoint: Checkpoint) -> None:
    """Delete a checkpoint. It is renamed first, so that it is never listed while half deleted."""
    checkpoint.path.rename(checkpoint.partial)
    shutil.rmtree(checkpoint.partial, ignore_errors=True)


def remove_unfinished(rundir: RunDir, up_to_generation: int) -> None:
    """Delete the folders that generations up to this one left half written or half deleted."""
    for path in rundir.checkpoints.glob(f"*{_PARTIAL}"):
        if (match := _NAME.fullmatch(path.stem)) and int(match[2]) <= up_to_generation:
            shutil.rmtree(path, ignore_errors=True)
