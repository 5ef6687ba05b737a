"""The `resume` command."""

from argparse import Namespace

from monarch_slurm.cli.parsing import Commands, add_overrides


def register(commands: Commands) -> None:
    parser = commands.on_run("resume", resume)
    add_overrides(parser)
    parser.add_argument("--wait", action="store_true", help="follow a queued run until it ends")
    parser.add_argument(
        "--new-code", action="store_true", help="take your code as it is now, not the frozen copy"
    )


def resume(arguments: Namespace) -> int:
    """Start a run again from its directory, the way that it was last started."""

    from monarch_slurm.cli.following import follow_queued
    from monarch_slurm.launch import resuming
    from monarch_slurm.launch.launcher import exit_status
    from monarch_slurm.report import aftermath
    from monarch_slurm.report.streams import ignore_output_errors
    from monarch_slurm.rundir import RunDir

    ignore_output_errors()
    rundir = RunDir.existing(arguments.dir)
    try:
        state = resuming.resume(rundir, arguments.overrides, new_code=arguments.new_code)
    finally:
        aftermath.wait_for_hooks()  # the end of a job would kill them
    state = state or follow_queued(rundir, wait=arguments.wait)
    return exit_status(state) if state else 0
