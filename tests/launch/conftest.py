"""Run directories for the tests of launching."""

import pytest

from monarch_slurm.rundir import Progress, events
from tests.support.launches import commit, start


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Work in an empty folder that holds the text which `check` trains on."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some text " * 100)


@pytest.fixture
def rundir(elsewhere):
    """Stopped, with checkpoints of the steps 10, 20 and 30."""
    rundir, journal = start("first")
    for step in (10, 20, 30):
        journal.append(commit(rundir, step))
    rundir.write_progress(Progress(step=30))
    journal.append(events.Finished(state="stopped"))
    return rundir
