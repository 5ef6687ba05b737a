"""The commands that look at runs: `status`, `logs`, `list`, `report`, `tensorboard`, `sync`."""

import json
import signal
from argparse import Namespace
from dataclasses import asdict

from monarch_slurm.cli.parser import Commands, add_json_flag
from monarch_slurm.rundir import RunDir, replace_file


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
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
    listing = commands.add("list", list_runs)
    listing.add_argument("dirs", nargs="*", metavar="DIR", help="a folder in which to find runs")
    add_json_flag(listing)
    commands.on_run("report", report)
    parser = commands.add("tensorboard", tensorboard)
    parser.add_argument("dir", metavar="DIR", help="a run directory, or a folder of them")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="by default a free one")
    add = commands.on_run("sync", sync).add_argument
    add("-f", "--follow", action="store_true", help="go on sending, until the run ends")


def status(arguments: Namespace) -> int:
    """Show where a run stands."""
    from monarch_slurm.run.reconcile import reconcile

    rundir = RunDir.existing(arguments.dir)
    if arguments.json:
        print(json.dumps(reconcile(rundir), indent=2, default=vars))
        return 0
    from monarch_slurm.report.status_view import status_table, watch

    if arguments.watch:
        return 0 if watch(rundir).state in ("completed", "stopped") else 1
    print(status_table(reconcile(rundir)))
    return 0


def logs(arguments: Namespace) -> None:
    """Show the ends of a run's logs, and then its events."""
    from monarch_slurm.report.log_view import LogView
    from monarch_slurm.rundir.logs import printable

    chosen = LogView.of(RunDir.existing(arguments.dir), arguments.rank, arguments.host)
    view = chosen.first_error if arguments.error else chosen.ends
    for text in chosen.follow() if arguments.follow else view():
        print(printable(text), end="", flush=arguments.follow)


def list_runs(arguments: Namespace) -> None:
    """Show your runs, or those found in the given folders."""
    from monarch_slurm.report import run_list
    from monarch_slurm.rundir import registry

    found = run_list.find_runs(arguments.dirs) if arguments.dirs else registry.registered_runs()
    entries = run_list.summarize_runs(found)
    if arguments.json:
        print(json.dumps({"runs": [*map(asdict, entries)]}, indent=2))
    elif entries:
        print(run_list.table(entries))
    elif arguments.dirs:
        print(f"No runs there, down to {run_list.MAX_DEPTH} folders deep.")
    else:
        print("No runs are on record. `monarch-slurm list DIR` finds those in a folder.")


def report(arguments: Namespace) -> None:
    """Write DIR/report.html: the curves, the faults, where the time went, and what to change."""
    from monarch_slurm.report.html_report import render
    from monarch_slurm.run.reconcile import reconcile

    rundir = RunDir.existing(arguments.dir)
    page = render(rundir, reconcile(rundir)).encode()
    try:
        replace_file(rundir.report, page, durable=False)
    except OSError as error:
        raise OSError(f"Cannot write {rundir.report}: {error.strerror}.") from None
    print(f"Wrote {rundir.report}")


def tensorboard(arguments: Namespace) -> None:
    """Serve the curves on this machine's loopback, and print the SSH tunnel that reaches them."""
    from monarch_slurm.report.tensorboard_server import directions, serve

    print(directions(serve(arguments.dir, arguments.port)), flush=True)
    while True:
        signal.pause()


def sync(arguments: Namespace) -> None:
    """Send W&B and MLflow what they lack of a run, as after a job that was offline."""
    from monarch_slurm.trackers.sync import sync

    sync(RunDir.existing(arguments.dir), follow=arguments.follow)
