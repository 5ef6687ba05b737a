"""The commands that only read a run."""

import os
import sys
from argparse import Namespace

from monarch_slurm.cli.parsing import Commands


def register(commands: Commands) -> None:
    add = commands.on_run("status", status).add_mutually_exclusive_group().add_argument
    add("--json", action="store_true", help="as one JSON object")
    add("--watch", action="store_true", help="keep showing it, until the run ends")
    parser = commands.on_run("logs", logs)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rank", type=int, metavar="N", help="only this rank: its whole log")
    add("--host", metavar="NAME", help="only this host: its agent, ranks and events")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-f", "--follow", action="store_true", help="print what is added, until the run ends")
    add("--error", action="store_true", help="the first error, without its echoes")


def status(arguments: Namespace) -> int:
    """Show where a run stands."""
    import json

    from monarch_slurm.report.status import read_status
    from monarch_slurm.rundir import RunDir

    rundir = RunDir.existing(arguments.dir)
    if arguments.watch:
        from monarch_slurm.report.watch import watch

        is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        return 0 if watch(rundir, is_terminal=is_terminal).state in ("completed", "stopped") else 1
    if arguments.json:
        print(json.dumps(read_status(rundir), indent=2, default=vars))
    else:
        from monarch_slurm.report.logs import printable
        from monarch_slurm.report.table import status_table

        print(printable(status_table(read_status(rundir))))
    return 0


def logs(arguments: Namespace) -> None:
    """Show the ends of a run's logs, and then its story."""
    from monarch_slurm.report.browsing import Selection
    from monarch_slurm.report.logs import printable
    from monarch_slurm.rundir import RunDir

    chosen = Selection.of(RunDir.existing(arguments.dir), arguments.rank, arguments.host)
    view = chosen.first_error if arguments.error else chosen.ends
    for text in chosen.follow() if arguments.follow else view():
        print(printable(text), end="", flush=arguments.follow)
