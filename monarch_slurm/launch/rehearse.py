"""`rehearse`: runs a short version of a job with and without faults, and compares the two."""

import contextlib
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.launch.preflight import check_launch, rundir_of
from monarch_slurm.launch.record import replace_path_prefix
from monarch_slurm.launch.source_files import SourceFiles
from monarch_slurm.recipe.entry_point import EntryPoint
from monarch_slurm.recipe.schema import LoggingSection, Recipe
from monarch_slurm.run.state import Recovery, RunState
from monarch_slurm.rundir import RunDir, events, write_json

STEPS = 40
_SAVE_EVERY = 10
_ROUNDING_GAP, _DILOCO_GAP = 0.01, 0.25
"""The allowed difference in loss when some batches were split among fewer replicas."""
FAULTS = [(7, "kill"), (13, "hang"), (18, "node"), (26, "controller"), (33, "corrupt checkpoint")]
_NEEDS_LOOP = (
    "rehearse has to see the steps and the state, so it needs the built-in trainer, or a script "
    "that uses Loop or RecoveryCallback."
)


@dataclass(frozen=True)
class RehearsalResult:
    """The recovery from each fault, and each check with whether it passed."""

    folder: Path
    recoveries: list[tuple[str, Recovery]]
    checks: list[tuple[str, bool]]

    @property
    def passed(self) -> bool:
        return all(passed for _, passed in self.checks)


def rehearse(recipe: Recipe, train: Callable[[Recipe], object]) -> RehearsalResult:
    """Run the rehearsal in a folder beside run.dir. `train` must block until its run has ended."""
    if recipe.run.program or (recipe.run.script and not _may_have_loop(recipe)):
        raise InputError(_NEEDS_LOOP)
    home = rundir_of(recipe).path
    check_launch(_shortened(recipe, Path(f"{home}-rehearsal")), recipe.cluster.all_nodes)
    home.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{home.name}-rehearsal-", dir=home.parent))

    def perform(name: str, faults: list[tuple[int, str]]) -> RunDir:
        rundir = RunDir(folder / name)
        rundir.control.mkdir(parents=True)
        write_json(rundir.rehearsal, {"faults": faults})
        train(_shortened(recipe, rundir.path))
        if RunState.read(rundir).state in ("stopped", "cancelled"):
            raise MonarchSlurmError(f"The rehearsal was interrupted. You may delete {folder}.")
        return rundir

    calm = perform("undisturbed", [])
    if RunState.read(calm).state != "completed":
        return RehearsalResult(folder, [], [("the undisturbed run completes", False)])
    if recipe.run.script and not _audit(calm)["samples"]:
        raise InputError(f"{_NEEDS_LOOP} You may delete {folder}.")
    disturbed = perform("disturbed", FAULTS)
    run_state = RunState.read(disturbed)
    recoveries = list(_recoveries(run_state).items())
    is_recovered = run_state.state == "completed" and len(recoveries) == len(FAULTS)
    is_regrouped = bool(recipe.min_live_replicas)
    checks = [("the run completes after every fault", is_recovered)]
    checks += compare_audits(_audit(calm), _audit(disturbed), is_regrouped=is_regrouped)
    is_on_cpu = run_state.last_generation and run_state.last_generation.device == "cpu"
    final = [
        {k: v for k, v in _audit(run)["staged"].items() if k[1] == STEPS}
        for run in (calm, disturbed)
    ]
    is_equal = bool(final[0]) and final[0] == final[1]
    # A script chooses for itself whether its kernels are deterministic, and may log no loss.
    is_exact = (
        is_equal or not _audit(calm)["loss"] if recipe.run.script else recipe.train.deterministic
    )
    if is_regrouped:
        gap = _loss_gap(calm, disturbed)
        allowed = _DILOCO_GAP if recipe.is_diloco else _ROUNDING_GAP
        checks.append((f"the losses differ by {gap:.2g}, and may by {allowed}", gap <= allowed))
    elif is_on_cpu or is_exact:
        checks.append(("the final weights are equal", is_equal))
    else:
        natural = _loss_gap(calm, perform("undisturbed-again", []))
        gap = _loss_gap(calm, disturbed)
        words = f"the losses differ by {gap:.2g}, and two undisturbed runs by {natural:.2g}"
        checks.append((words, gap <= 2 * natural))  # both gaps sample the same noise
    return RehearsalResult(folder, recoveries, checks)


def _may_have_loop(recipe: Recipe) -> bool:
    """False if the script's own code never names this package. It would then train to its end."""
    sources = SourceFiles(recipe)
    sources.take_imported(EntryPoint.parse(recipe.run.script or ""))
    contents = [content for content, _ in sources.files.values()]
    return not contents or any(b"monarch_slurm" in content for content in contents)


def _shortened(recipe: Recipe, directory: Path) -> Recipe:
    schedule = recipe.optimizer.schedule_steps or recipe.train.steps
    home = str(rundir_of(recipe))
    return replace(
        recipe,
        # Otherwise the task or the script would write over what the real run has written.
        task=replace_path_prefix(recipe.task, home, str(directory)),
        env=replace_path_prefix(recipe.env, home, str(directory)),
        run=replace(
            recipe.run,
            dir=str(directory),
            args=replace_path_prefix(recipe.run.args, home, str(directory)),
            name=f"{recipe.run.name}-rehearsal",
            start_from=None,
            after=[],
            hook=None,
        ),
        train=replace(recipe.train, steps=STEPS, epochs=None),
        optimizer=replace(recipe.optimizer, schedule_steps=max(schedule, STEPS)),
        checkpoint=replace(recipe.checkpoint, every_steps=_SAVE_EVERY, keep=2, keep_every=None),
        logging=LoggingSection(),
        cluster=replace(recipe.cluster, min_nodes=None),  # shrinking would change the rounding
    )


def _recoveries(run_state: RunState) -> dict[str, Recovery]:
    """For each injected fault, the last of the recoveries that it caused."""
    found: dict[str, Recovery] = {}
    fault, recoveries = None, iter(run_state.recoveries)
    for _, event in run_state.record.entries:
        is_restart = isinstance(event, events.Restarted) and event.rung != "regroup"
        if isinstance(event, events.FaultInjected):
            fault = event.fault
        elif is_restart or isinstance(event, events.Requeued):
            recovery = next(recoveries)
            if fault:
                found[fault] = recovery
    return found


Audit = dict[str, dict[tuple[str, int], set[str]]]
"""All values that the workers noted, by kind and then by rank and step."""


def _audit(rundir: RunDir) -> Audit:
    noted: Audit = defaultdict(dict)
    for path in rundir.logs.glob("audit-*.log"):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):
                kind, step, value = json.loads(line)
                noted[kind].setdefault((path.stem, step), set()).add(json.dumps(value))
    return noted


def compare_audits(
    calm: Audit, disturbed: Audit, *, is_regrouped: bool = False
) -> list[tuple[str, bool]]:
    """Check that restores were exact and that each step had the same samples in both runs.

    `is_regrouped` means that ranks changed as replicas came and went, so all ranks are pooled.
    """
    restored, staged = disturbed["restored"], disturbed["staged"]
    samples: list[object] = [calm["samples"], disturbed["samples"]]
    if is_regrouped:
        restored, staged = _pooled(restored), _pooled(staged)
        samples = [_kept_numbers(calm), _kept_numbers(disturbed)]
    is_faithful = all(hashes <= staged.get(place, set()) for place, hashes in restored.items())
    return [
        ("each restored state has the hash that was saved", bool(restored) and is_faithful),
        ("each step has the same samples", bool(samples[0]) and samples[0] == samples[1]),
    ]


def _pooled(noted: dict[tuple[str, int], set[str]]) -> dict[tuple[str, int], set[str]]:
    pooled: dict[tuple[str, int], set[str]] = defaultdict(set)
    for (_, step), values in noted.items():
        pooled["", step] |= values
    return pooled


def _kept_numbers(audit: Audit) -> dict[int, list[int]]:
    """For each step, the sample numbers of the last generation that trained it."""
    tries: dict[tuple[int, int], list[int]] = defaultdict(list)
    for (_, step), values in audit["numbers"].items():
        for generation, numbers in map(json.loads, values):
            tries[step, generation] += numbers
    return {step: sorted(numbers) for (step, _), numbers in sorted(tries.items())}


def _loss_gap(first: RunDir, second: RunDir) -> float:
    ours, theirs = (_pooled(_audit(run)["loss"]) for run in (first, second))
    return max(
        abs(float(a) - float(b))
        for place, losses in ours.items()
        for a in losses
        for b in theirs.get(place, {"inf"})
    )
