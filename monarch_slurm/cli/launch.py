"""Writes the starter recipes and sbatch files that ship in the package.

The commands that start runs: `init`, `run`, `submit`, `rehearse`, `resume` and `sweep`.
"""

import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from monarch_slurm.cli.parser import Commands, add_overrides
from monarch_slurm.rundir import RunDir

_PACKAGE = Path(__file__).resolve().parent.parent


def write_starter_files(target: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and whether it was written. A file that exists is left alone."""
    source = _PACKAGE / "starter"
    if not source.is_dir():
        source = _PACKAGE.parent  # an editable install
    for path in sorted([*source.glob("recipes/**/*.*"), *source.glob("sbatch/*.sbatch")]):
        if "__pycache__" in path.parts:
            continue
        copy = target / path.relative_to(source)
        is_new = not copy.exists()
        if is_new:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(path.read_bytes())
        yield copy, is_new


if TYPE_CHECKING:
    from monarch_slurm.run.state import StateName


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    add = commands.add("init", init_command).add_argument
    add("dir", nargs="?", default=".", metavar="DIR", help="where to write them")
    commands.on_recipe("run", run_command)
    add = commands.on_recipe("submit", submit_command).add_argument
    add("--wait", action="store_true", help="follow the run until it ends")
    add("--dry-run", action="store_true", help="check, and print the script")
    add = commands.on_recipe("rehearse", rehearse_command).add_argument
    add("--submit", action="store_true", help="on Slurm, and not on this machine")
    parser = commands.on_run("resume", resume_command)
    add_overrides(parser)
    add = parser.add_argument
    add("--wait", action="store_true", help="follow a queued run until it ends")
    add("--new-code", action="store_true", help="take your code as it is now, not the frozen copy")
    add = commands.on_recipe("sweep", sweep_command).add_argument
    add("--max-running", type=int, metavar="N", help="members at a time")
    add("--dry-run", action="store_true", help="check, and print the script")


def init_command(arguments: Namespace) -> None:
    """Write the starter recipes and sbatch files."""

    for path, written in write_starter_files(Path(arguments.dir)):
        print(f"wrote {path}" if written else f"kept  {path}, which exists")
    print(f"Next: monarch-slurm run {shlex.quote(str(Path(arguments.dir, 'recipes/tiny.yaml')))}")


def run_command(arguments: Namespace) -> int:
    """Train here, or on the surrounding Slurm allocation. An existing run.dir is resumed."""
    from monarch_slurm.launch import launcher
    from monarch_slurm.launch.preflight import rundir_of
    from monarch_slurm.recipe.load import load_recipe
    from monarch_slurm.run.hook import wait_for_hooks
    from monarch_slurm.rundir.logs import ignore_output_errors

    ignore_output_errors()
    words = [arguments.recipe, *arguments.overrides]
    try:
        if state := launcher.continue_if_requeued(words):
            return launcher.exit_status(state)
        recipe = load_recipe(arguments.recipe, arguments.overrides)
        state = launcher.run(recipe, words)
    finally:
        wait_for_hooks()  # The end of a Slurm job would kill them.
    _print_next_steps(rundir_of(recipe), state)
    return launcher.exit_status(state)


def submit_command(arguments: Namespace) -> int:
    """Queue a run on Slurm, and return. An existing run.dir is resumed."""
    from monarch_slurm.launch.launcher import exit_status
    from monarch_slurm.launch.submit import awaited_by, prepare_submission, submit
    from monarch_slurm.recipe.load import load_recipe

    if arguments.dry_run:
        recipe = load_recipe(arguments.recipe, arguments.overrides)
        awaited_by(recipe)
        print(prepare_submission(recipe)[2], end="")
        return 0
    rundir = RunDir(submit(arguments.recipe, arguments.overrides).dir)
    if (state := _follow_queued(rundir, wait=arguments.wait)) is None:
        return 0
    _print_next_steps(rundir, state)
    return exit_status(state)


def rehearse_command(arguments: Namespace) -> int:
    """Run a short version of a job with and without faults. Exits 1 unless they agree."""
    from rich.table import Column

    from monarch_slurm.launch import launcher
    from monarch_slurm.launch.handle import wait_for_end
    from monarch_slurm.launch.rehearse import rehearse
    from monarch_slurm.launch.submit import submit
    from monarch_slurm.recipe.load import load_recipe
    from monarch_slurm.recipe.schema import Recipe
    from monarch_slurm.report.format import format_table
    from monarch_slurm.report.progress import ProgressPrinter

    def on_slurm(recipe: Recipe) -> None:
        queued = submit(recipe)
        try:
            wait_for_end(RunDir(queued.dir), None, ProgressPrinter(RunDir(queued.dir), 0).update)
        except KeyboardInterrupt:
            queued.cancel()
            raise

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    result = rehearse(recipe, on_slurm if arguments.submit else launcher.run_here)
    rows = []
    for fault, recovery in result.recoveries:
        seconds = "never" if recovery.seconds is None else f"{recovery.seconds:.1f}"
        rows.append([fault, recovery.action, seconds, str(recovery.steps_lost or 0)])
    numbers = [Column(name, justify="right") for name in ("seconds to recover", "steps lost")]
    print("\n" + format_table([Column("fault", min_width=18), "answer", *numbers], rows))
    for check, passed in result.checks:
        print(f"{'ok    ' if passed else 'FAILED'}  {check}")
    print(f"The runs are in {result.folder}, which you may delete.")
    return 0 if result.passed else 1


def resume_command(arguments: Namespace) -> int:
    """Start a run again from its directory, the way that it was last started."""
    from monarch_slurm.launch.launcher import exit_status
    from monarch_slurm.launch.resume import resume
    from monarch_slurm.run.hook import wait_for_hooks
    from monarch_slurm.rundir.logs import ignore_output_errors

    ignore_output_errors()
    rundir = RunDir.existing(arguments.dir)
    try:
        state = resume(rundir, arguments.overrides, new_code=arguments.new_code)
    finally:
        wait_for_hooks()  # The end of a Slurm job would kill them.
    state = state or _follow_queued(rundir, wait=arguments.wait)
    return exit_status(state) if state else 0


def sweep_command(arguments: Namespace) -> None:
    """Queue a run for each combination of values, given as key=a,b,c, in one job array."""
    from monarch_slurm.launch.handle import Run
    from monarch_slurm.launch.sweep import plan_sweep, split_words

    planned = plan_sweep(arguments.recipe, *split_words(arguments.overrides), arguments.max_running)
    for directory, state in planned.left_alone.items():
        stream = sys.stderr if arguments.dry_run else sys.stdout
        print(f"Left alone with its earlier settings, as it is {state}: {directory}", file=stream)
    if arguments.dry_run:
        if planned.due:
            print(f"{planned.script}# For: sbatch {' '.join(planned.flags)}")
        return
    planned.queue()
    for _, launch in planned.due:
        print(f"Submitted job {Run(launch.rundir.path).job_id}. Run directory: {launch.rundir}")
    print(f"Check on them with: monarch-slurm list {shlex.quote(str(planned.recipe.run.dir))}")


def _follow_queued(rundir: RunDir, *, wait: bool) -> "StateName | None":
    """Announce a queued job. With `wait`, follow the run and return the state that it ends in."""
    from monarch_slurm.launch.handle import Run, wait_for_end
    from monarch_slurm.report.progress import ProgressPrinter
    from monarch_slurm.run.reconcile import reconcile_wait
    from monarch_slurm.run.state import RunState

    run_state = RunState.read(rundir)
    print(f"Submitted job {run_state.job_id}. Run directory: {rundir}", flush=True)
    for other in reconcile_wait(rundir):
        print(f"It waits for {other.dir}, which is {other.state}.", flush=True)
    if not wait:
        print(f"Check on it with: monarch-slurm status {shlex.quote(str(rundir))}")
        return None
    printer = ProgressPrinter(rundir, run_state.launch_epoch + 1)
    try:
        return wait_for_end(rundir, None, printer.update).state
    except KeyboardInterrupt:
        print("\nStopping. Another Ctrl-C leaves it to finish that alone.", flush=True)
        Run(rundir.path).stop()
        return wait_for_end(rundir, None, printer.update).state


def _print_next_steps(rundir: RunDir, state: str) -> None:
    if state == "stopped":
        print("The same command resumes the run.")
    if state in ("completed", "stopped") and any(rundir.tensorboard.glob("*")):
        beside = Path(sys.executable).with_name("monarch-slurm")
        program = str(beside) if beside.exists() and not shutil.which(beside.name) else beside.name
        print(f"To see the curves: {shlex.join([program, 'tensorboard', str(rundir)])}")
