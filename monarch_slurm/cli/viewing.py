"""The commands that show a run in a browser."""

from argparse import Namespace

from monarch_slurm.cli.parsing import Commands


def register(commands: Commands) -> None:
    commands.on_run("report", report)
    parser = commands.add("tensorboard", tensorboard)
    parser.add_argument("dir", metavar="DIR", help="a run directory, or a folder of them")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="by default a free one")


def report(arguments: Namespace) -> None:
    """Write DIR/report.html: the curves, the faults, where the time went, and what to change."""
    from monarch_slurm.report.page.document import render
    from monarch_slurm.rundir import RunDir, replace_file

    rundir = RunDir.existing(arguments.dir)
    page = render(rundir).encode()
    try:
        replace_file(rundir.report, page, durable=False)
    except OSError as error:
        raise OSError(f"Cannot write {rundir.report}: {error.strerror}.") from None
    print(f"Wrote {rundir.report}")


def tensorboard(arguments: Namespace) -> None:
    """Serve the curves on this machine's loopback, and print the SSH tunnel that reaches them."""
    import signal

    from monarch_slurm.report.board import directions, serve

    print(directions(serve(arguments.dir, arguments.port)), flush=True)
    while True:
        signal.pause()
