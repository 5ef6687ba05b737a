"""`run.start_from`, on synthetic checkpoints."""

import shutil

import pytest

from monarch_slurm import InputError
from monarch_slurm.checkpoint import catalog
from monarch_slurm.checkpoint.manifest import Manifest
from monarch_slurm.rundir import RunDir, events
from tests.support.launches import check, commit, steps, stopped
from tests.support.runs import flip_a_byte

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_a_new_run_holds_the_other_runs_checkpoint_by_itself(rundir):
    source = catalog.checkpoint_of(rundir, 20).path
    check("second", "run.start_from=first").claim().append(events.Finished(state="stopped"))
    second = RunDir("second")
    assert steps(second) == [30]
    check("second", f"run.start_from={source}").claim().append(events.Finished(state="stopped"))
    [held] = catalog.list_checkpoints(second)
    assert (held.path / "shard").samefile(source / "shard")
    shutil.rmtree(rundir.path)
    catalog.verify(held.path)
    assert Manifest.read(held.path).position.samples == 160
    assert check("second", f"run.start_from={source}").start_from is None
    commit(second, 25)
    assert check("second", "run.start_from=nowhere").start_from is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=7", "model.layers is . there and 7 here"),
        ("train.steps=29", "already reached step 30"),
        ("run.start_from=nowhere", "does not exist"),
        ("run.script=this", "saved by the built-in model"),
        ("run.name=damaged", "does not match its checksum"),
    ],
)
def test_a_start_that_cannot_work_is_refused_before_anything_is_made(rundir, override, message):
    flip_a_byte(catalog.checkpoint_of(rundir, 30).path / "shard")
    with pytest.raises(InputError, match=message):
        check("second", "run.start_from=first", override)
    assert not RunDir("second").path.exists()


def test_another_start_does_not_replace_a_milestone():
    stopped("one")
    stopped("other")
    launch = check("branch", "run.start_from=one")
    launch.claim().append(events.Finished(state="stopped"))
    assert check("branch", "run.start_from=other").start_from
    catalog.checkpoint_of(launch.rundir, 10).mark(kept=True)
    with pytest.raises(InputError, match="would replace the milestone"):
        check("branch", "run.start_from=other")


def test_a_new_run_is_told_of_a_skip_that_lies_before_its_start(capsys):
    stopped("one")
    check("branch", "run.start_from=one", "phases.11.skip_samples=8")
    assert "never be skipped" not in capsys.readouterr().err
    check("branch", "run.start_from=one", "phases.10.skip_samples=8")
    assert "never be skipped" in capsys.readouterr().err
