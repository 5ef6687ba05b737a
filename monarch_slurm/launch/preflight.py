"""Everything that is checked before a run starts or queues, and the claim on its directory."""

import os
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from monarch_slurm import events, journal
from monarch_slurm.checkpoint.catalog import Rewind, list_checkpoints
from monarch_slurm.errors import InputError
from monarch_slurm.journal import DeposedError, Journal
from monarch_slurm.launch.branching import StartCheckpoint
from monarch_slurm.launch.code.freezing import FreezePlan, plan_freeze
from monarch_slurm.launch.inputs import gather_inputs, install_inputs
from monarch_slurm.launch.kept_layout import kept_layout
from monarch_slurm.launch.notes import notes_on
from monarch_slurm.launch.origin import LaunchOrigin
from monarch_slurm.launch.rewinding import finish_rewinds
from monarch_slurm.launch.vacancy import in_use_error, require_inactive
from monarch_slurm.node.cores import check_cpu_masks
from monarch_slurm.planning.choice import layout_notes, with_planned_layout
from monarch_slurm.recipe.layout import plan_layout, requested_gpus
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.redaction import Redactor, private_texts
from monarch_slurm.report import aftermath, liveness, registry
from monarch_slurm.report.history import RunState
from monarch_slurm.rocm import presets
from monarch_slurm.rundir import RunDir, is_disk_full, make_private, nearest_existing, try_writing
from monarch_slurm.stored import StoredRecipe, resolve_and_check_resume


@dataclass(frozen=True)
class Launch:
    """A recipe that has passed the checks, and the directory as they saw it."""

    rundir: RunDir
    stored: StoredRecipe
    history: RunState
    scratch: tempfile.TemporaryDirectory[str]
    """Holds the files that belong in the run directory's `inputs`."""
    freeze: FreezePlan
    branch: StartCheckpoint | None

    def claim(self) -> Journal:
        recipe = self.stored.recipe
        try:
            self.rundir.create()  # first, as it sets the clock
            launched = events.Launched(
                name=recipe.run.name,
                steps=0 if recipe.run.runs_user_code else recipe.train.steps,
                **liveness.this_process(),
            )
            rewound = [events.Rewound(step=cut.step) for cut in Rewind.unfinished(self.rundir)]
            redactor = Redactor(private_texts(asdict(recipe)), public=str(self.rundir))
            claimed = Journal.claim(
                self.rundir, self.history.record, *rewound, launched, redactor=redactor
            )
            try:
                self._furnish(claimed.epoch)
            except (InputError, OSError) as error:
                refusal = _unwritable(self.rundir, error) if isinstance(error, OSError) else error
                claimed.append(ending := events.Finished(state="failed", error=str(refusal)))
                aftermath.announce(self.rundir, ending)
                raise
        except DeposedError:
            raise in_use_error(self.rundir, "another run that started at the same moment") from None
        except OSError as error:
            raise _unwritable(self.rundir, error) from None
        journal.reserve_space(self.rundir)
        registry.register_run(self.rundir)
        return claimed

    def _furnish(self, epoch: int) -> None:
        rundir = self.rundir
        make_private(rundir.slurm)  # an earlier launch may have left it open
        if private_texts(asdict(self.stored.recipe)):
            make_private(rundir.logs)  # programs print their arguments and variables
            make_private(rundir.generations)
        finish_rewinds(rundir)
        held = list_checkpoints(rundir)
        if self.branch and held:  # first, or a crash would leave the old one under the new key
            self.branch.install(rundir)
        install_inputs(Path(self.scratch.name), rundir, is_fresh=bool(self.branch) or not held)
        self.scratch.cleanup()
        self.freeze.write(rundir, epoch)
        self.stored.write(rundir)
        if self.branch and not held:  # last, as a run with a checkpoint must have a recipe
            self.branch.install(rundir)


def rundir_of(recipe: Recipe) -> RunDir:
    assert recipe.run.dir is not None
    return RunDir(recipe.run.dir)


def check_launch(
    recipe: Recipe, nodes: int, own_job_id: str | None = None, *, origin: LaunchOrigin | None = None
) -> Launch:
    """Raises InputError for what would fail later. Creates nothing in the run directory."""
    rundir = rundir_of(recipe)
    _check_nodes(recipe, nodes)
    check_cpu_masks(recipe)
    presets.check_presets(recipe)
    _check_writable(rundir)
    history = require_inactive(rundir, own_job_id)
    branch = StartCheckpoint.wanted_by(recipe, rundir, history)
    checkpoints = [] if branch else list_checkpoints(rundir)
    earlier = StoredRecipe.read(rundir) if checkpoints else None
    saved_step = branch.step if branch else checkpoints[-1].step if checkpoints else 0
    if not recipe.run.runs_user_code and saved_step > recipe.train.steps:
        holder = "run.start_from" if branch else rundir
        fix = "Raise it." if branch else "Raise it, or start a new run with another run.dir."
        raise InputError(
            f"train.steps is {recipe.train.steps}, but {holder} has already reached step "
            f"{saved_step}. {fix}"
        )
    scratch = tempfile.TemporaryDirectory(prefix="monarch-slurm-")
    found = gather_inputs(recipe, rundir, earlier, Path(scratch.name))
    stored = resolve_and_check_resume(
        found, earlier, [checkpoint.step for checkpoint in checkpoints]
    )
    training_nodes = nodes - recipe.cluster.spare_nodes
    kept = kept_layout(recipe, training_nodes, earlier.recipe, rundir, history) if earlier else None
    stored = replace(stored, recipe=with_planned_layout(stored.recipe, training_nodes, kept))
    _check_workers(stored.recipe, training_nodes)
    notes = [*notes_on(stored.recipe, earlier.recipe if earlier else None, saved_step)]
    notes += layout_notes(stored.recipe, training_nodes)
    if branch:
        branch.check(stored)
        notes += branch.notes(stored)
    freeze = plan_freeze(recipe, rundir, origin or LaunchOrigin())
    for note in (*notes, *freeze.notes, *presets.describe(recipe)):
        print(f"note: {note}", file=sys.stderr)
    return Launch(rundir, stored, history, scratch, freeze, branch)


def _check_nodes(recipe: Recipe, nodes: int) -> None:
    cluster = recipe.cluster
    if cluster.spare_nodes >= nodes:
        raise InputError(
            f"cluster.spare_nodes is {cluster.spare_nodes}, which leaves none of the {nodes} "
            "node(s) to train. Ask for more nodes."
        )
    nodes -= cluster.spare_nodes
    if (cluster.min_nodes or 0) > nodes:
        raise InputError(
            f"cluster.min_nodes is more than the {nodes} node(s) that train. Lower it."
        )


def _check_workers(recipe: Recipe, nodes: int) -> None:
    cluster = recipe.cluster
    gpus = 0 if cluster.device == "cpu" else requested_gpus(recipe)
    if gpus and cluster.procs_per_node and cluster.procs_per_node > gpus:
        raise InputError(
            f"cluster.procs_per_node ({cluster.procs_per_node}) is more than slurm.gpus_per_node "
            f"({gpus}), and each worker needs a GPU of its own. Lower it, or set it to auto."
        )
    # Otherwise only the nodes can tell the number of workers, and the controller checks it.
    procs = cluster.procs_per_node or gpus or int(cluster.device == "cpu")
    if procs and not recipe.run.runs_user_code:
        plan_layout(recipe, nodes, procs)


def _check_writable(rundir: RunDir) -> None:
    """`checkpoints` is tried too, because it may be a link to another file system."""
    for folder in (rundir.path, *filter(os.path.lexists, [rundir.checkpoints])):
        try:
            try_writing(nearest_existing(folder))
        except OSError as error:
            raise _unwritable(rundir, error, folder) from None


def check_slurm_can_log(rundir: RunDir) -> None:
    """Slurm starts no job or task whose output file it cannot open, and cannot say why."""
    try:
        try_writing(nearest_existing(rundir.logs))
    except OSError as error:
        raise _unwritable(rundir, error, rundir.logs) from None


def _unwritable(rundir: RunDir, error: OSError, folder: Path | None = None) -> InputError:
    place = folder or (rundir if is_disk_full(error) else error.filename) or rundir
    return InputError(
        f"run.dir: cannot write to {place}: {error.strerror}. {rundir.advice_on(error)}"
    )
