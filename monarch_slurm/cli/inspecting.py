"""The commands that only read a run."""

import json
from argparse import Namespace
from dataclasses import asdict

from monarch_slurm.cli.parsing import Commands, add_json_flag
from monarch_slurm.errors import InputError
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import last_lines, printable
from monarch_slurm.report.status import read_status
from monarch_slurm.report.wording import narrate, status_table
from monarch_slurm.rundir import RunDir

_TAIL_LINES = 20
_RANKS_SHOWN = 8


def register(commands: Commands) -> None:
    add_json_flag(commands.on_run("status", status))
    commands.on_run("logs", logs).add_argument(
        "--rank", type=int, help="print this rank's whole log instead"
    )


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
