"""The `checkpoint` commands."""

from argparse import Namespace
from pathlib import Path

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.checkpoint.manifest import Manifest, find_damage
from monarch_slurm.cli.parsing import Commands
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.rundir import RunDir


def register(commands: Commands) -> None:
    actions = commands.group("checkpoint", "List, verify or export a run's checkpoints.")
    actions.on_run("list", checkpoint_list)
    actions.on_run("verify", checkpoint_verify)
    export = actions.on_run("export", checkpoint_export)
    export.add_argument("out", metavar="OUT", help="a new folder")
    export.add_argument("--step", type=int, help="of the checkpoint; by default the newest")
    export.add_argument("--dtype", choices=("fp32", "bf16"), default="fp32", help="of the weights")


def checkpoint_list(arguments: Namespace) -> None:
    """List the checkpoints, oldest first."""
    checkpoints = list_checkpoints(RunDir.existing(arguments.dir))
    print(f"{'step':>10}  {'MiB':>10}  path" if checkpoints else "The run has no checkpoint.")
    for checkpoint in checkpoints:
        try:
            size = f"{sum(file.bytes for file in Manifest.read(checkpoint.path).files) / 2**20:.1f}"
        except CheckpointError:
            size = "damaged"
        print(f"{checkpoint.step:>10}  {size:>10}  {checkpoint.path}")


def checkpoint_verify(arguments: Namespace) -> int:
    """Check every file of a run's checkpoints, or of one checkpoint. Exits 1 on damage."""
    given = Path(arguments.dir).absolute()
    if given.is_dir() and (given.name.startswith("step-") or (given / "manifest.json").exists()):
        paths = [given]
    else:
        given = given.parent if given == RunDir(given.parent).checkpoints else given
        paths = [checkpoint.path for checkpoint in list_checkpoints(RunDir.existing(given))]
    if not paths:
        print("The run has no checkpoint.")
        return 1
    sound = True
    for path in paths:
        try:
            damage = find_damage(path, Manifest.read(path).files)
        except CheckpointError as error:
            damage = str(error)
        if path.exists():  # else a run that is training has just pruned it
            print(f"DAMAGED  {path}: {damage}" if damage else f"ok       {path}", flush=True)
            sound = sound and not damage
    return 0 if sound else 1


def checkpoint_export(arguments: Namespace) -> None:
    """Write a checkpoint's weights and tokenizer as a folder that transformers loads."""
    rundir = RunDir.existing(arguments.dir)
    paths = {checkpoint.step: checkpoint.path for checkpoint in list_checkpoints(rundir)}
    if not paths:
        raise InputError(f"{rundir} has no checkpoint yet. `monarch-slurm stop` saves one.")
    step = max(paths) if arguments.step is None else arguments.step
    if step not in paths:
        raise InputError(f"Step {step} has no checkpoint. Choose: {', '.join(map(str, paths))}.")
    from monarch_slurm.train.export import export

    export(rundir, paths[step], Path(arguments.out).absolute(), arguments.dtype)
    print(f"Wrote step {step} to {arguments.out}.")
