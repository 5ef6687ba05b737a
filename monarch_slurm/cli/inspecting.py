"""The commands that only read a run."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.checkpoint.manifest import Manifest, find_damage
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import last_lines, printable
from monarch_slurm.report.status import read_status
from monarch_slurm.report.wording import narrate, status_table
from monarch_slurm.rundir import RunDir

_TAIL_LINES = 20
_RANKS_SHOWN = 8


def status(arguments: Namespace) -> None:
    """Show where a run stands."""
    current = read_status(RunDir.existing(arguments.dir))
    print(
        json.dumps(asdict(current), indent=2)
        if arguments.json
        else printable(status_table(current))
    )


def logs(arguments: Namespace) -> None:
    """Show the ends of a run's logs, and then its story."""
    rundir = RunDir.existing(arguments.dir)
    history = History.read(rundir)
    apart = dict(enumerate(history.rank_logs(rundir)))
    if arguments.rank is not None:
        path = apart.get(arguments.rank) or rundir.rank_log(arguments.rank)
        if not path.exists():
            raise InputError(f"Rank {arguments.rank} has written no log in {rundir.logs}.")
        with path.open(errors="replace") as log:
            for line in log:
                print(printable(line), end="")
        return
    failed_rank = history.last_failure.rank if history.last_failure else None
    paths = [
        *map(rundir.agent_log, range(_RANKS_SHOWN)),
        rundir.controller_log,
        rundir.rank_log(0, "program"),
        *map(rundir.rank_log, sorted({*range(_RANKS_SHOWN), failed_rank or 0})),
        *sorted(rundir.logs.glob("replica*.log"))[:_RANKS_SHOWN],
    ]
    if history.launch and not history.launch.steps:
        paths.append(rundir.output_log)
    if history.job_id and not history.recoveries and not history.generations:
        paths.append(rundir.job_log(history.job_id))  # later it only repeats the story
    for path in paths:
        if lines := last_lines(path, _TAIL_LINES):
            print(f"==> logs/{path.name} <==", *lines, "", sep="\n")
    print("==> journal <==")
    for _, event in history.record.entries:
        if told := narrate(event):
            print(printable(told))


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
