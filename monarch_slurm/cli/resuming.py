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
    import shlex

    from monarch_slurm.launch import resuming
    from monarch_slurm.launch.handle import Run, wait_for_end
    from monarch_slurm.launch.launcher import exit_status
    from monarch_slurm.report import aftermath, liveness
    from monarch_slurm.report.follower import Follower
    from monarch_slurm.report.history import History
    from monarch_slurm.rundir import RunDir

    rundir = RunDir.existing(arguments.dir)
    if state := resuming.resume(rundir, arguments.overrides, new_code=arguments.new_code):
        aftermath.wait_for_hooks()  # the end of a job would kill them
        return exit_status(state)
    history = History.read(rundir)
    print(f"Submitted job {history.job_id}. Run directory: {rundir}", flush=True)
    for other in liveness.review_wait(rundir):
        print(f"It waits for {other.dir}, which is {other.state}.", flush=True)
    if not arguments.wait:
        print(f"Check on it with: monarch-slurm status {shlex.quote(str(rundir))}")
        return 0
    follower = Follower(rundir, history.launch_epoch + 1)
    try:
        return exit_status(wait_for_end(rundir, None, follower.update).state)
    except KeyboardInterrupt:
        print("\nSaving and stopping. Another Ctrl-C leaves it to finish that alone.", flush=True)
        Run(rundir.path).stop()
        return exit_status(wait_for_end(rundir, None, follower.update).state)
