"""The `checkpoint` commands."""

import contextlib
import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from monarch_slurm.checkpoint.catalog import checkpoint_of, is_checkpoint, list_checkpoints
from monarch_slurm.checkpoint.manifest import Manifest, find_damage
from monarch_slurm.cli.parser import Commands
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.rundir import RunDir


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    actions = commands.group("checkpoint", "List, save, keep, go back to or export checkpoints.")
    actions.on_run("list", checkpoint_list)
    actions.on_run("verify", checkpoint_verify)
    add = actions.on_run("save", checkpoint_save).add_argument
    add("--keep", action="store_true", help="make it a milestone, which is never pruned")
    add = actions.on_run("keep", checkpoint_keep).add_argument
    add("step", type=int, metavar="STEP", help="of the checkpoint")
    add("--undo", action="store_true", help="let it be pruned again")
    add = actions.on_run("rewind", checkpoint_rewind).add_argument
    add("step", type=int, metavar="STEP", help="of the checkpoint to go on from")
    export = actions.on_run("export", checkpoint_export)
    add = export.add_argument
    add("out", metavar="OUT", help="a new folder")
    add("--step", type=int, help="of the checkpoint; by default the newest")
    add("--dtype", choices=("fp32", "bf16"), default="fp32", help="of the weights")
    add("--adapter", action="store_true", help="write the LoRA adapters alone, for peft")
    add("--base", metavar="MODEL", help="where a LoRA run's base is, if it has moved")
    add = export.add_mutually_exclusive_group().add_argument
    add("--new-code", action="store_true", help="let the task's live code write the export")
    add("--no-code", action="store_true", help="run none of the task's code; write only weights")


def checkpoint_list(arguments: Namespace) -> None:
    """List the checkpoints, oldest first."""
    from rich.table import Column

    from monarch_slurm.report.format import format_table

    rows = []
    for checkpoint in list_checkpoints(RunDir.existing(arguments.dir)):
        try:
            size = f"{sum(file.bytes for file in Manifest.read(checkpoint.path).files) / 2**20:.1f}"
        except CheckpointError:
            size = "damaged"
        mark = "  (milestone)" if checkpoint.is_milestone else ""
        rows.append([str(checkpoint.step), size, f"{checkpoint.path}{mark}"])
    columns = [Column("step", justify="right"), Column("MiB", justify="right"), Column("path")]
    print(format_table(columns, rows) if rows else "The run has no checkpoint.")


def checkpoint_save(arguments: Namespace) -> None:
    """Have a run save at its next step and train on, and wait for the checkpoint."""
    from monarch_slurm.launch.checkpoints import save_now

    saved = save_now(RunDir.existing(arguments.dir), keep=arguments.keep)
    kept = " as a milestone" if arguments.keep else ""
    print(f"Saved step {saved.step}{kept}: {saved.path}")


def checkpoint_keep(arguments: Namespace) -> None:
    """Make a checkpoint a milestone, which is never pruned."""
    checkpoint = checkpoint_of(RunDir.existing(arguments.dir), arguments.step)
    checkpoint.mark(kept=not arguments.undo)
    fate = "may be pruned after the next save" if arguments.undo else "is a milestone"
    print(f"Step {checkpoint.step} {fate}: {checkpoint.path}")


def checkpoint_rewind(arguments: Namespace) -> None:
    """Go back to an earlier checkpoint. The later ones are set aside, and never resumed."""
    from monarch_slurm.launch.checkpoints import rewind

    rundir = RunDir.existing(arguments.dir)
    abandoned = rewind(rundir, arguments.step)
    print(f"The run is back at step {arguments.step}.")
    if abandoned:
        steps = ", ".join(str(checkpoint.step) for checkpoint in abandoned)
        folder = shlex.quote(str(rundir.checkpoints))  # It may be pasted after `rm -r`.
        print(f"Set aside: step {steps}. You may delete {folder}/*.abandoned")
    print(f"Go on with: monarch-slurm resume {shlex.quote(str(rundir))}")


def checkpoint_verify(arguments: Namespace) -> int:
    """Check every file of a run's checkpoints, or of one checkpoint. Exits 1 on damage."""
    given = Path(arguments.dir).absolute()
    if is_checkpoint(given) or (given / "manifest.json").exists():
        paths = [given]
    else:
        given = given.parent if given == RunDir(given.parent).checkpoints else given
        paths = [checkpoint.path for checkpoint in list_checkpoints(RunDir.existing(given))]
    if not paths:
        print("The run has no checkpoint.")
        return 1
    all_intact = True
    for path in paths:
        try:
            damage: object = find_damage(path, Manifest.read(path).files)
        except CheckpointError as error:
            damage = error
        if path.exists():  # A run that is training may just have pruned it.
            print(f"DAMAGED  {path}: {damage}" if damage else f"ok       {path}", flush=True)
            all_intact = all_intact and not damage
    return 0 if all_intact else 1


def checkpoint_export(arguments: Namespace) -> None:
    """Write a checkpoint's weights and tokenizer as a folder that transformers loads."""
    rundir = RunDir.existing(arguments.dir)
    checkpoint = checkpoint_of(rundir, arguments.step)
    from monarch_slurm.models.hf_export import export
    from monarch_slurm.run.stored_recipe import StoredRecipe

    if arguments.no_code and StoredRecipe.read(rundir).recipe.model.code_dir:
        raise InputError(
            f"--no-code: the model of {rundir} cannot be exported without its own code, which is "
            f"in {rundir.imported_config}. Read that code, and leave the option out."
        )
    out = Path(arguments.out).absolute()
    runs_task = arguments.new_code or (rundir.exported_by_task.exists() and not arguments.no_code)
    options = {"adapter": arguments.adapter, "base": arguments.base, "runs_task": runs_task}
    with _cleaning_up_on_signals(), contextlib.ExitStack() as stack:
        if runs_task:
            stack.enter_context(_as_in_training(rundir, new_code=arguments.new_code))
        export(rundir, checkpoint.path, out, arguments.dtype, **options)
    print(f"Wrote step {checkpoint.step} to {arguments.out}.")


@contextlib.contextmanager
def _as_in_training(rundir: RunDir, *, new_code: bool) -> Iterator[None]:
    """Give a task the code, the variables and the working directory that it had in the workers."""
    from monarch_slurm.frozen_code import adopt_frozen_code
    from monarch_slurm.launch.record import LaunchRecord

    record = LaunchRecord.latest(rundir)
    if not (record and record.recipe.run.task):
        yield
        return
    if not new_code:
        adopt_frozen_code(str(rundir))
    for name, value in record.recipe.env.items():
        if name == "PYTHONPATH":
            sys.path[:0] = filter(None, (value or "").split(":"))
        elif value is not None:
            os.environ[name] = value
    with contextlib.chdir(record.directory if os.path.isdir(record.directory) else "."):
        yield


@contextlib.contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Turn a signal that would end the process into an exception, and ignore any later ones."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    ending = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
    handled = [number for number in ending if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, unwind) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # torch may have wrapped the interrupt in an error of its own.
            raise SystemExit(128 + received[0])
