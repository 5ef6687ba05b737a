"""Reading a run while its file system is away or gives errors."""

import errno
import threading
from pathlib import Path

import pytest

from monarch_slurm import Run, load_recipe
from monarch_slurm.errors import OutageError
from monarch_slurm.launch import run_after
from monarch_slurm.run import waiting
from monarch_slurm.run.reconcile import reconcile
from monarch_slurm.run.state import CACHE_FILE, RunState
from monarch_slurm.rundir import events, outage
from tests.support.run_directories import Campaign
from tests.support.runs import SMALL


@pytest.fixture
def mounted(tmp_path):
    """A run of this process, on a file system that goes away when its folder is renamed."""
    return Campaign(tmp_path / "mount/run", ago=0)


def test_waiting_for_a_run_outlasts_an_absent_file_system(mounted, tmp_path):
    run = Run(mounted.rundir.path)
    run.status()
    mounted.finish()
    (tmp_path / "mount").rename(tmp_path / "away")
    coming_back = threading.Timer(0.2, (tmp_path / "away").rename, [tmp_path / "mount"])
    coming_back.start()
    assert run.wait(timeout=60).state == "completed"
    coming_back.join()


def test_a_foreground_wait_ends_if_the_other_runs_file_system_stays_away(
    mounted, tmp_path, monkeypatch
):
    pauses = iter([lambda: (tmp_path / "mount").rename(tmp_path / "away")])
    monkeypatch.setattr(outage, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(run_after, "poll_pause", lambda *_: next(pauses)() and 0)
    other = mounted.rundir.path
    settings = [f"run.dir={tmp_path}/next", f"run.after={other}", f"run.start_from={other}"]
    with pytest.raises(OutageError):
        run_after.wait_for_others(load_recipe(SMALL, settings), None)


def test_a_stale_cache_is_not_taken_for_a_journal_that_cannot_be_read(tmp_path, monkeypatch):
    campaign = Campaign(tmp_path / "run")
    campaign.start_job()
    for step in range(200):
        campaign.tell(events.CheckpointCommitted, step=step, path="checkpoint", seconds=1)
    RunState.read_cached(campaign.rundir).save_cache(campaign.rundir)
    assert (campaign.rundir.path / CACHE_FILE).exists()
    stale = RunState.read_cached(campaign.rundir)
    campaign.finish()
    real_open = Path.open

    def failing_open(path, *args, **kwargs):
        if path.suffix == ".jsonl":
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_open(path, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing_open)
        for read in (
            lambda rundir: reconcile(rundir, ask_slurm=lambda _: None),
            waiting.state_of,
            stale.is_current,
        ):
            with pytest.raises(OSError, match="Stale file handle"):
                read(campaign.rundir)
    assert reconcile(campaign.rundir, ask_slurm=lambda _: None).state == "completed"
