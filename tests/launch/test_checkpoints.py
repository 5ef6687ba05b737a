"""Milestones, saves on demand and rewinds, on synthetic checkpoints."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm.checkpoint import catalog
from monarch_slurm.cli import main
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events
from tests.support.launches import check, commit, start, steps, stopped
from tests.support.runs import flip_a_byte, wait_until

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_milestones_stay_and_do_not_count_until_they_are_released(rundir, capsys):
    assert main(["checkpoint", "keep", "first", "10"]) == 0
    commit(rundir, 35)
    catalog.prune(rundir, 1, keep_every=20)
    commit(rundir, 40)
    catalog.prune(rundir, 2)
    assert steps(rundir) == [10, 20, 35, 40]
    main(["checkpoint", "list", "first"])
    assert capsys.readouterr().out.count("(milestone)") == 2
    main(["checkpoint", "keep", "first", "20", "--undo"])
    catalog.prune(rundir, 1, keep_every=20)
    assert steps(rundir) == [10, 35, 40]
    assert main(["checkpoint", "keep", "first", "11"]) == 2
    assert "Choose: 10, 35, 40" in capsys.readouterr().err


def test_a_rewind_abandons_what_is_later_milestones_too(rundir):
    catalog.checkpoint_of(rundir, 30).mark(kept=True)
    assert main(["checkpoint", "rewind", "first", "10"]) == 0
    assert steps(rundir) == [10]
    assert len([*rundir.checkpoints.glob("*.abandoned")]) == 2
    assert (rundir.read_progress().step, rundir.read_progress().loss) == (10, 0.1)
    assert RunState.read(rundir).record.entries[-1][1] == events.Rewound(step=10)
    commit(rundir, 20, generation=2)
    assert steps(rundir) == [10, 20]


def test_a_rewind_that_is_cut_short_holds_and_the_next_launch_finishes_it(rundir):
    catalog.Rewind(rundir, 10, 1).begin()
    assert steps(rundir) == [10]
    check("first", "train.steps=15").claim()
    assert sorted(path.suffix for path in rundir.checkpoints.iterdir()) == ["", *[".abandoned"] * 2]
    assert rundir.read_progress().step == 10
    assert RunState.read(rundir).record.entries[-2][1] == events.Rewound(step=10)


def test_a_rewind_needs_a_sound_target_and_a_run_at_rest(rundir, capsys):
    flip_a_byte(catalog.checkpoint_of(rundir, 10).path / "shard")
    assert main(["checkpoint", "rewind", "first", "10"]) == 2
    assert "does not match its checksum" in capsys.readouterr().err
    start("first")
    assert main(["checkpoint", "rewind", "first", "20"]) == 2
    assert "is in use" in capsys.readouterr().err
    assert steps(rundir) == [10, 20, 30]


@pytest.mark.parametrize("outcome", ["saved", "full", "ended"])
def test_a_save_on_demand_waits_for_its_outcome(outcome, capsys):
    rundir, journal = start("live")
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(main, ["checkpoint", "save", "live", "--keep"])
        wait_until(lambda: rundir.requested("save", journal.epoch) or asking.done())
        full = events.CheckpointFailed(step=7, reason="No space left")
        endings = {"full": full, "ended": events.Finished(state="cancelled")}
        journal.append(endings.get(outcome) or commit(rundir, 7))
        assert asking.result(60) == (outcome != "saved")
    words = {"saved": "Saved step 7 as a milestone", "full": "No space", "ended": "now cancelled"}
    assert words[outcome] in "".join(capsys.readouterr())
    assert all(found.is_milestone for found in catalog.list_checkpoints(rundir))
    assert not rundir.requested("save", journal.epoch)


def test_a_save_is_refused_where_none_can_come(rundir, capsys):
    assert main(["checkpoint", "save", "first"]) == 2
    assert "the run is stopped" in capsys.readouterr().err
    start("plain", "script", "run.script=this")
    assert main(["checkpoint", "save", "plain"]) == 2
    assert "has no monarch_slurm.Loop" in capsys.readouterr().err


def test_a_run_that_is_named_like_a_checkpoint_verifies():
    stopped("step-1")
    assert main(["checkpoint", "verify", "step-1"]) == 0
