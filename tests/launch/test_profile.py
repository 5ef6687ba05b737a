"""`profile`, with the test in the place of the controller and the worker."""

from concurrent.futures import ThreadPoolExecutor

from monarch_slurm.launch import profile
from monarch_slurm.rundir import events, replace_file
from monarch_slurm.rundir.profiles import ProfileSlot
from tests.support.launches import launched
from tests.support.runs import wait_until


def test_a_rank_that_writes_no_trace_gives_its_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(profile, "_POLL_SECONDS", 0.01)
    layout = {"device": "cpu", "replicate": 1, "shard": 1, "hosts": ["a"], "pids": [[1]]}
    started = events.GenerationStarted(generation=1, step=0, checkpoint=None, **layout)
    rundir = launched(tmp_path / "run", started)
    slot = ProfileSlot(rundir, 1)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(profile.take_profile, rundir, 1, ["0"])
        wait_until(lambda: slot.is_waiting() or asking.done())
        replace_file(slot.take().failure_of(0, rundir), b"the disk is full")
        slot.close()
        assert asking.result(60).problems == ["Rank 0 wrote no trace: the disk is full"]
