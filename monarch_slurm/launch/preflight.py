"""Everything that is checked before a run starts or is queued, and the claim on its directory.

The run's model, tokenizer and data are fetched here too, because a launch has network access.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from monarch_slurm.checkpoint.catalog import Rewind, list_checkpoints
from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.hub import fetch
from monarch_slurm.data.token_files import TOKENIZER_DIR
from monarch_slurm.data.tokenizer import BYTES
from monarch_slurm.errors import InputError
from monarch_slurm.launch.checkpoints import finish_rewinds
from monarch_slurm.launch.epochs import with_steps_of_epochs
from monarch_slurm.launch.freeze import FreezePlan, plan_freeze
from monarch_slurm.launch.record import LaunchOrigin, LaunchRecord
from monarch_slurm.launch.start_from import StartCheckpoint
from monarch_slurm.models.hf_config import code_files
from monarch_slurm.models.hf_files import CONFIG_FILES, WEIGHT_FILES, saved_tensors
from monarch_slurm.models.hf_import import (
    config_file,
    has_tokenizer,
    with_checked_weights,
    with_imported_model,
)
from monarch_slurm.node.placement import check_cpu_masks
from monarch_slurm.planning.planner import layout_notes, with_planned_layout
from monarch_slurm.planning.traces import shared_tracer
from monarch_slurm.recipe.entry_point import check_entry_point
from monarch_slurm.recipe.keys import KEYS, unset_keys
from monarch_slurm.recipe.parallel_dims import plan_layout, requested_gpus
from monarch_slurm.recipe.schema import ParallelSection, Recipe
from monarch_slurm.recipe.validate import check_model
from monarch_slurm.rocm import presets
from monarch_slurm.run import finish, liveness
from monarch_slurm.run.frozen_base import FrozenBase
from monarch_slurm.run.reconcile import in_use_error, require_inactive
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe, resolve_and_check_resume
from monarch_slurm.rundir import (
    RunDir,
    events,
    is_disk_full,
    journal,
    make_private,
    nearest_existing,
    registry,
    replace_file,
    try_writing,
)
from monarch_slurm.rundir.journal import DeposedError, Journal
from monarch_slurm.rundir.redaction import Redactor, private_texts
from monarch_slurm.slurm import container
from monarch_slurm.slurm.sbatch import setup_lines, syntax_problem
from monarch_slurm.trackers.identity import note_launch
from monarch_slurm.trackers.settings import check_trackers


def gather_inputs(
    recipe: Recipe, rundir: RunDir, earlier: StoredRecipe | None, scratch: Path
) -> StoredRecipe:
    """Check and fetch what the run trains from, and fill in the keys that follow from it.

    Files for the run directory are left in `scratch`. A run that resumes needs no network.
    """
    run = recipe.run
    for key, entry in run.own_code.items():
        check_entry_point(key, entry, same_python=recipe.slurm.shares_our_python)
    if run.task and recipe.slurm.shares_our_python:
        _try_task(recipe)
    if run.task or run.runs_user_code:
        return StoredRecipe(recipe, Corpus())

    source, weights = recipe.model.source, None
    if source and earlier and source == earlier.recipe.model.source:
        recipe = _with_checked_forward(with_imported_model(recipe, earlier.recipe.model))
    elif source:
        recipe, weights = _import_model(recipe, scratch / rundir.imported_config.name)

    tokenizer = recipe.data.tokenizer or _models_tokenizer(recipe, rundir, earlier)
    was = earlier and (earlier.recipe.data.tokenizer or earlier.recipe.model.source)
    data, own_copy = recipe.data, rundir.inputs / TOKENIZER_DIR
    if earlier and data.chat_template == earlier.recipe.data.chat_template and own_copy.is_dir():
        tokenizer = str(own_copy) if tokenizer and tokenizer == was else tokenizer
        data = replace(data, chat_template=data.chat_template and str(own_copy))
    elif earlier and tokenizer and tokenizer == was and earlier.corpus.tokenizer == BYTES:
        tokenizer = BYTES  # The folder held an export of this tokenizer, and may be gone by now.
    before = earlier.corpus if earlier else None
    corpus = build_corpus(replace(recipe, data=data), scratch, tokenizer, before, rundir.inputs)
    model = replace(recipe.model, vocab_size=recipe.model.vocab_size or corpus.vocab_size)
    check_model(recipe := replace(recipe, model=model))
    return StoredRecipe(recipe, corpus, str(weights) if weights else None)


def _gather_with_frozen_base(
    recipe: Recipe,
    rundir: RunDir,
    earlier: StoredRecipe | None,
    parent: StoredRecipe | None,
    scratch: Path,
) -> StoredRecipe:
    """`gather_inputs` for a LoRA run, which reads the base's weights at every start.

    A run that resumes, or that starts from a checkpoint of `parent`, needs the same base as before.
    """
    source = recipe.model.init_from or ""
    if earlier and earlier.base:  # The model stays as it was resolved, even if the base has moved.
        base = earlier.base.find(source)
        found = gather_inputs(_from(recipe, earlier.base.source), rundir, earlier, scratch)
    else:
        theirs = parent.base if parent else None
        pinned = theirs.on_hub if theirs and theirs.source == source else None
        found = gather_inputs(_from(recipe, "@".join(pinned or [source])), rundir, earlier, scratch)
        if not found.weights:  # The run began without LoRA, and will be refused for that.
            return found
        folder = Path(found.weights)
        files = {os.path.relpath(saved.path, folder) for saved in saved_tensors(folder).values()}
        base = FrozenBase.record(source, folder, files)
    return replace(found, recipe=_from(found.recipe, source), weights=base.folder, base=base)


def _from(recipe: Recipe, source: str) -> Recipe:
    return replace(recipe, model=replace(recipe.model, init_from=source))


def _import_model(recipe: Recipe, copies: Path) -> tuple[Recipe, Path | None]:
    """Resolve the Hugging Face model, check its weights, and copy its configs and its code."""
    recipe, weights = with_imported_model(recipe), None
    check_model(recipe)  # may refuse the model before the large download
    if recipe.lora.rank:
        from monarch_slurm.models.lora import check_adapters

        check_adapters(recipe)
    recipe = _with_checked_forward(recipe)
    if source := recipe.model.init_from:
        weights = fetch("model.init_from", source, (*CONFIG_FILES, *WEIGHT_FILES))
        recipe = with_checked_weights(recipe, weights)
    config = weights / "config.json" if weights else config_file(recipe.model)
    copies.mkdir()
    shutil.copyfile(config, copies / "config.json")
    for path in (config.with_name("generation_config.json"), *code_files(recipe.model)):
        if path.exists():
            shutil.copyfile(path, copies / path.name)
    return recipe, weights


def _with_checked_forward(recipe: Recipe) -> Recipe:
    if recipe.model.name != "transformers":
        return recipe
    from monarch_slurm.models.transformers_spec import with_checked_forward

    recipe, notes = with_checked_forward(recipe)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    return recipe


def _models_tokenizer(recipe: Recipe, rundir: RunDir, earlier: StoredRecipe | None) -> str | None:
    """The tokenizer that comes with the recipe's model. A bare config has none."""
    model = recipe.model
    if not model.config:
        return model.init_from
    if earlier and model.config == earlier.recipe.model.config:
        if (rundir.inputs / TOKENIZER_DIR).is_dir():
            return earlier.recipe.data.tokenizer or model.config  # stands for the run's own copy
        return BYTES if earlier.corpus.tokenizer == BYTES else None
    is_file = os.path.isfile(os.path.expanduser(model.config))
    source = str(config_file(model).parent) if is_file else model.config
    return source if has_tokenizer(source) else None


def install_inputs(scratch: Path, rundir: RunDir, *, is_fresh: bool) -> None:
    """Copy what `gather_inputs` left in `scratch` into the run directory."""
    if is_fresh:
        shutil.rmtree(rundir.inputs, ignore_errors=True)
    for folder, _, names in os.walk(scratch):
        for name in names:
            copy = rundir.inputs / Path(folder, name).relative_to(scratch)
            copy.parent.mkdir(parents=True, exist_ok=True)
            replace_file(copy, Path(folder, name).read_bytes())


def _try_task(recipe: Recipe) -> None:
    """Import the user's task, so that a mistake in it shows before the job waits in the queue."""
    from monarch_slurm.train.task import find_task

    try:
        find_task(recipe)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        problem = f"importing {recipe.run.task} raised {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError | NameError | SystemExit):
            raise InputError(f"run.task: {problem}. Mend that, then start again.") from None
        print(f"note: {problem}. It may work on a compute node.", file=sys.stderr)


# Agents and workers find each other, and the proxy for Slurm's commands, on the node's own network.
_ISOLATING = {"--net", "-n"}
_EASILY_LOST = [*(name for name in KEYS if name.startswith("optimizer.")), "checkpoint.keep_every"]


def check_site(recipe: Recipe) -> None:
    """Raise InputError if `slurm.node_setup` or the container cannot work. Local runs skip this."""
    slurm = recipe.slurm
    setup_lines(slurm.node_setup, "slurm.node_setup")
    if not slurm.container:
        return
    if isolating := _ISOLATING & {*slurm.container_args}:
        raise InputError(
            f"slurm.container_args: {isolating.pop()} would cut the nodes off from each other. "
            "Remove it."
        )
    image = container.image_file(slurm)
    may_be_staged = slurm.node_setup or (image and image.name in "\n".join(slurm.setup))
    if image and not may_be_staged and not os.access(image, os.R_OK):
        raise InputError(
            f"slurm.container: {image} does not exist, or cannot be read. Check the path, or "
            "write an image in a registry as docker://NAME."
        )
    container.needed_paths(recipe)


def _notes_on(recipe: Recipe, before: Recipe | None, saved_step: int) -> Iterator[str]:
    """Warn of legal but suspect settings. `before` is the recipe that saved the checkpoints."""
    if not recipe.run.runs_user_code:
        yield from _on_schedules(recipe, saved_step)
    if before:
        yield from _on_changes(before, recipe, saved_step)
    if recipe.run.hook and (problem := syntax_problem(recipe.run.hook)):
        yield f"run.hook is not valid shell, so it will fail: {problem}"


def _on_schedules(recipe: Recipe, saved_step: int) -> Iterator[str]:
    steps, length = recipe.train.steps, recipe.optimizer.schedule_steps or 0
    key, warmup = recipe.train.length_key, recipe.optimizer.warmup_steps
    if saved_step == steps:
        yield f"the run has already reached step {steps}. Raise {key} to train on."
    elif length < steps and recipe.optimizer.schedule != "constant":
        yield (
            f"the learning rate's schedule ends at step {length}. To stretch it, set "
            f"optimizer.schedule_steps={steps}."
        )
    advice = f"A usual choice is optimizer.warmup_steps={-(-steps // 10)}."
    if saved_step < steps <= warmup:
        yield (
            f"the run has {steps} steps and its warm-up {warmup}, so the learning rate reaches "
            f"{steps / warmup:.0%} of optimizer.lr only at its end. {advice}"
        )
    elif not saved_step and warmup > steps / 5 and "optimizer.warmup_steps" in unset_keys(recipe):
        yield f"the default warm-up takes {warmup} of the run's {steps} steps. {advice}"
    if late := [step for step in recipe.phases if step > steps]:
        yield f"the phase of step {late[0]} lies beyond {key}."
    if not (recipe.checkpoint.every_steps or recipe.checkpoint.every_seconds):
        yield "no checkpoints are scheduled, so a requeue after a crash redoes the whole job."


def _on_changes(before: Recipe, recipe: Recipe, saved_step: int) -> Iterator[str]:
    """Point out settings that differ from the last launch, such as a lost `resume` override."""
    for name in _EASILY_LOST:
        values = KEYS[name].of(before), KEYS[name].of(recipe)
        was, now = ("null" if value is None else value for value in values)
        if was != now:
            yield f"{name} was {was} and is now {now}."
    steps, optimizer = recipe.train.steps, recipe.optimizer
    ends_early = saved_step < steps < min(before.train.steps, optimizer.schedule_steps or 0)
    if ends_early and optimizer.schedule != "constant" and not recipe.run.runs_user_code:
        yield (
            f"the run now ends at step {steps}, before its learning rate has decayed. To shorten "
            f"the schedule too, set optimizer.schedule_steps={steps}."
        )
    if recipe.data.validation_files != before.data.validation_files:
        yield "data.validation_files has changed, so the validation curve may jump at this step."
    if recipe.run.start_from not in (None, before.run.start_from):
        yield "run.start_from is ignored, as the run has checkpoints of its own."
    for step, phase in before.phases.items():
        if step > saved_step and step not in recipe.phases:
            yield f"the last launch's phase of step {step} ({phase.describe()}) is dropped."


def _kept_layout(
    recipe: Recipe, nodes: int, earlier: Recipe, rundir: RunDir, run_state: RunState
) -> ParallelSection | None:
    """The stored `parallel` section, unless the user has changed it or the number of workers.

    A different layout changes the rounding, and a later release's planner may choose differently.
    `nodes` excludes the spares, and `earlier` is the stored recipe of the last launch.
    """
    record = LaunchRecord.latest(rundir)
    if record is None or record.recipe.parallel != recipe.parallel:
        return None
    # If the last launch never left the queue, use the number of nodes that it asked for.
    had_nodes = run_state.job_nodes if run_state.last_job_epoch else earlier.cluster.all_nodes
    before = (had_nodes - earlier.cluster.spare_nodes, _workers_per_node(earlier))
    return earlier.parallel if before == (nodes, _workers_per_node(recipe)) else None


def _workers_per_node(recipe: Recipe) -> int:
    return recipe.cluster.procs_per_node or requested_gpus(recipe)


@dataclass(frozen=True)
class Launch:
    """A recipe that has passed the checks, and the state of its directory at that time."""

    rundir: RunDir
    stored: StoredRecipe
    run_state: RunState
    scratch: tempfile.TemporaryDirectory[str]
    """Holds the files that belong in the run directory's `inputs`."""
    freeze: FreezePlan
    start_from: StartCheckpoint | None

    def claim(self) -> Journal:
        """Take the run directory over, and write the recipe, the inputs and the code into it."""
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
                self.rundir, self.run_state.record, *rewound, launched, redactor=redactor
            )
            try:
                self._populate(claimed.epoch)
            except (InputError, OSError) as error:
                refusal = _unwritable(self.rundir, error) if isinstance(error, OSError) else error
                finish.finish_run(self.rundir, claimed, "failed", str(refusal))
                raise
        except DeposedError:
            raise in_use_error(self.rundir, "another run that started at the same moment") from None
        except OSError as error:
            raise _unwritable(self.rundir, error) from None
        journal.reserve_space(self.rundir)
        registry.register_run(self.rundir)
        return claimed

    def _populate(self, epoch: int) -> None:
        rundir = self.rundir
        make_private(rundir.slurm)  # an earlier launch may have left it open
        if private_texts(asdict(self.stored.recipe)):
            make_private(rundir.logs)  # programs print their arguments and variables
            make_private(rundir.generations)
        finish_rewinds(rundir)
        held = list_checkpoints(rundir)
        resumed_step = held[-1].step if held and not self.start_from else None
        note_launch(rundir, self.stored.recipe, resumed_step, self.run_state.generations)
        if self.start_from and held:  # first, or a crash leaves a new recipe on old weights
            self.start_from.install(rundir)
        install_inputs(Path(self.scratch.name), rundir, is_fresh=bool(self.start_from) or not held)
        self.scratch.cleanup()
        self.freeze.write(rundir, epoch)
        self.stored.write(rundir)
        if self.start_from and not held:  # last, as a run with a checkpoint must have a recipe
            self.start_from.install(rundir)


def rundir_of(recipe: Recipe) -> RunDir:
    """The run directory of a loaded recipe."""
    assert recipe.run.dir is not None
    return RunDir(recipe.run.dir)


@shared_tracer()
def check_launch(
    recipe: Recipe, nodes: int, own_job_id: str | None = None, *, origin: LaunchOrigin | None = None
) -> Launch:
    """Check a launch, and raise InputError if it would fail. This creates nothing in run.dir."""
    rundir = rundir_of(recipe)
    _check_nodes(recipe, nodes)
    check_cpu_masks(recipe)
    presets.check_presets(recipe)
    tracker_notes = [*check_trackers(recipe)]
    _require_writable(rundir, rundir.path)
    if os.path.lexists(rundir.checkpoints):  # it may be a link to another file system
        _require_writable(rundir, rundir.checkpoints)
    run_state = require_inactive(rundir, own_job_id)
    start_from = StartCheckpoint.wanted_by(recipe, rundir, run_state)
    checkpoints = [] if start_from else list_checkpoints(rundir)
    earlier = StoredRecipe.read(rundir) if checkpoints else None
    before = earlier.recipe if earlier else None
    saved_steps = [checkpoint.step for checkpoint in checkpoints]
    saved_step = start_from.step if start_from else max(saved_steps, default=0)
    if not (recipe.run.runs_user_code or recipe.train.epochs) and saved_step > recipe.train.steps:
        raise InputError(
            f"train.steps is {recipe.train.steps}, but {rundir} has already reached step "
            f"{saved_step}. Raise it, or start a new run with another run.dir."
        )
    scratch = tempfile.TemporaryDirectory(prefix="monarch-slurm-")
    if recipe.lora.rank:
        parent = start_from.parent if start_from else None
        found = _gather_with_frozen_base(recipe, rundir, earlier, parent, Path(scratch.name))
    else:
        found = gather_inputs(recipe, rundir, earlier, Path(scratch.name))
    found = with_steps_of_epochs(found, earlier, checkpoints, start_from, Path(scratch.name))
    stored = resolve_and_check_resume(found, earlier, saved_steps)
    training_nodes = nodes - recipe.cluster.spare_nodes
    kept = _kept_layout(recipe, training_nodes, before, rundir, run_state) if before else None
    stored = replace(stored, recipe=with_planned_layout(stored.recipe, training_nodes, kept))
    _check_workers(stored.recipe, training_nodes)
    notes = [*_notes_on(stored.recipe, before, saved_step)]
    notes += layout_notes(stored.recipe, training_nodes)
    if start_from:
        start_from.check(stored)
        notes += start_from.notes(stored)
    freeze = plan_freeze(recipe, rundir, origin or LaunchOrigin())
    for note in (*notes, *freeze.notes, *tracker_notes, *presets.describe(recipe)):
        print(f"note: {note}", file=sys.stderr)
    return Launch(rundir, stored, run_state, scratch, freeze, start_from)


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
    # If this is 0, the number of workers is known only on the nodes, and the controller checks it.
    procs = cluster.procs_per_node or gpus or int(cluster.device == "cpu")
    if procs and not recipe.run.runs_user_code:
        plan_layout(recipe, nodes, procs)


def check_slurm_can_log(rundir: RunDir) -> None:
    """Slurm silently drops a job whose output file it cannot open, so try that folder first."""
    _require_writable(rundir, rundir.logs)


def _require_writable(rundir: RunDir, folder: Path) -> None:
    try:
        try_writing(nearest_existing(folder))
    except OSError as error:
        raise _unwritable(rundir, error, folder) from None


def _unwritable(rundir: RunDir, error: OSError, folder: Path | None = None) -> InputError:
    place = folder or (rundir if is_disk_full(error) else error.filename) or rundir
    return InputError(
        f"run.dir: cannot write to {place}: {error.strerror}. {rundir.advice_on(error)}"
    )
