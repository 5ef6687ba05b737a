"""What `submit` and `resume` do once a job is queued."""

import shlex

from monarch_slurm.launch.handle import Run, wait_for_end
from monarch_slurm.report import liveness
from monarch_slurm.report.follower import Follower
from monarch_slurm.report.history import History, State
from monarch_slurm.rundir import RunDir


def follow_queued(rundir: RunDir, *, wait: bool) -> State | None:
    """With `wait`, returns how the run has ended."""
    history = History.read(rundir)
    print(f"Submitted job {history.job_id}. Run directory: {rundir}", flush=True)
    for other in liveness.review_wait(rundir):
        print(f"It waits for {other.dir}, which is {other.state}.", flush=True)
    if not wait:
        print(f"Check on it with: monarch-slurm status {shlex.quote(str(rundir))}")
        return None
    follower = Follower(rundir, history.launch_epoch + 1)
    try:
        return wait_for_end(rundir, None, follower.update).state
    except KeyboardInterrupt:
        print("\nStopping. Another Ctrl-C leaves it to finish that alone.", flush=True)
        Run(rundir.path).stop()
        return wait_for_end(rundir, None, follower.update).state
