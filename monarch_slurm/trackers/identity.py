"""`trackers/run.json`, which says as which run the trackers know a run directory.

A tracker cannot take points back. So when the user replaces a part of the run's history, the run
gets a new id, and the tracker gets the whole of the new history as a run of its own.
"""

import contextlib
import secrets
from dataclasses import asdict, dataclass, field, replace

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, known_fields, read_json, write_json
from monarch_slurm.trackers.settings import chosen_trackers


def _new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, kw_only=True)
class Identity:
    """The id of a run in the trackers, and which of the directory's curves belong to it."""

    id: str = field(default_factory=_new_id)
    dir: str
    """The run directory at the last launch, by which a copy is told from the original."""
    first_generation: int = 0
    """The event files of earlier generations are those of another run in this directory."""
    rewound_to: int | None = None

    @classmethod
    def read(cls, rundir: RunDir) -> "Identity | None":
        """The directory's identity, or None if no launch has asked for a tracker."""
        try:
            return cls(**known_fields(cls, read_json(rundir.trackers / "run.json")))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None

    def write(self, rundir: RunDir) -> None:
        rundir.trackers.mkdir(exist_ok=True)
        write_json(rundir.trackers / "run.json", asdict(self))

    def display_name(self, recipe: Recipe) -> str:
        suffix = "" if self.rewound_to is None else f" (rewound to {self.rewound_to})"
        return recipe.run.name + suffix


def note_launch(rundir: RunDir, recipe: Recipe, saved_step: int | None, generations: int) -> None:
    """Decide whether a launch continues the trackers' run. Call it before the recipe is stored.

    `saved_step` is that of the checkpoint that the run resumes from, or None for a fresh run.
    `generations` counts those that the directory has seen.
    """
    identity = Identity.read(rundir)
    if not (identity or chosen_trackers(recipe)):
        return
    if saved_step is None or not identity:
        first = generations + 1 if saved_step is None else 0
        Identity(dir=str(rundir), first_generation=first).write(rundir)
        return
    if _is_copy(identity, rundir):
        identity = replace(identity, id=_new_id())
    replace(identity, dir=str(rundir)).write(rundir)
    redoes_steps = rundir.read_progress().step > saved_step
    if redoes_steps and _trains_differently(StoredRecipe.read(rundir).recipe, recipe):
        from monarch_slurm.rundir.tfevents import EventWriter

        # The job would cut the abandoned steps from the files only after its sender has read them.
        with contextlib.suppress(OSError):  # a run can train without its curves
            EventWriter(rundir.tensorboard, generations, saved_step).close()
        note_rewind(rundir, saved_step)


def note_rewind(rundir: RunDir, step: int) -> None:
    """Give the run a new id, as its steps after `step` are abandoned."""
    if old := Identity.read(rundir):
        replace(old, id=_new_id(), rewound_to=step).write(rundir)


def _trains_differently(before: Recipe, recipe: Recipe) -> bool:
    """True if the user has changed what a step computes, so that redone steps are new ones."""
    was, now = (
        (each.optimizer, each.phases, each.task, each.run.args) for each in (before, recipe)
    )
    return was != now


def _is_copy(identity: Identity, rundir: RunDir) -> bool:
    """True if the original still exists. A directory that was moved keeps its id."""
    original = RunDir(identity.dir)
    with contextlib.suppress(OSError):
        theirs = Identity.read(original)
        return bool(theirs and theirs.id == identity.id and not original.path.samefile(rundir.path))
    return False
