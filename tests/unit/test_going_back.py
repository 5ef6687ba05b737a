"""Milestones, saves on demand, rewinds and `run.start_from`, on synthetic checkpoints."""

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.checkpoint import catalog
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import FileRecord, Manifest, Position
from monarch_slurm.cli import main
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.launch.record import BatchFile
from monarch_slurm.launch.sbatch_file import with_changes
from monarch_slurm.run import liveness
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import Progress, RunDir, events
from tests.support.runs import SMALL, flip_a_byte, wait_until


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some text " * 100)


def check(name, *overrides):
    return check_launch(load_recipe(SMALL, [f"run.dir={name}", "data.files=a.txt", *overrides]), 1)


def commit(rundir, step, generation=1):
    checkpoint, content = Checkpoint.at(rundir, step, generation), b"state %d" % step
    checkpoint.partial.mkdir()
    (checkpoint.partial / "shard").write_bytes(content)
    record = FileRecord("shard", len(content), hashlib.sha256(content).hexdigest())
    Manifest(Position(step=step, samples=8 * step, loss=1 / step), [record]).write(
        checkpoint.partial
    )
    checkpoint.publish()
    return events.CheckpointCommitted(step=step, path=checkpoint.relative_path, seconds=1)


def start(name, guest=None, *overrides):
    launch = check(name, *overrides)
    journal = launch.claim()
    journal.append(events.JobStarted(nodes=1, **liveness.this_process()))
    layout = {"device": "cpu", "replicate": 1, "shard": 1, "hosts": [], "pids": []}
    journal.append(
        events.GenerationStarted(generation=1, step=0, checkpoint=None, guest=guest, **layout)
    )
    return launch.rundir, journal


@pytest.fixture
def rundir():
    """Stopped, with checkpoints of the steps 10, 20 and 30."""
    rundir, journal = start("first")
    for step in (10, 20, 30):
        journal.append(commit(rundir, step))
    rundir.write_progress(Progress(step=30))
    journal.append(events.Finished(state="stopped"))
    return rundir


def steps(rundir):
    return [checkpoint.step for checkpoint in catalog.list_checkpoints(rundir)]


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


@pytest.mark.parametrize(
    ("history", "way"),
    [
        ("local", "local"),
        ("salloc", "allocation"),
        ("batch queued batch", "sbatch"),  # with a successor
        ("local launched queued batch", "submit"),
        ("queued batch launched local launched", "local"),
    ],
)
def test_the_journal_tells_how_a_run_was_last_started(history, way):
    launch, me = check("run"), liveness.this_process()
    journal = launch.claim()
    known = {
        "launched": events.Launched(name="run", steps=1, **me),
        "queued": events.JobQueued(job_id="1", cluster=None),
        "local": events.JobStarted(nodes=1, **me),
        "salloc": events.JobStarted(nodes=1, job_id="1", **me),
        "batch": events.JobStarted(nodes=1, job_id="1", batch=True, **me),
    }
    for word in history.split():
        journal.append(known[word])
    assert RunState.read(launch.rundir).start_method == way


def test_changed_slurm_keys_win_over_the_options_of_the_sbatch_file():
    kept = BatchFile("a.sh", ["--time=5", "--qos=low", "--gres=gpu:1", "--no-kill"], [])
    changes = ["slurm.time=9", "slurm.gpus_per_node=2", "cluster.nodes=3", "slurm.extra.mem=1G"]
    changed = with_changes(kept, load_recipe(SMALL), load_recipe(SMALL, changes), RunDir("/moved"))
    assert set(changed.options) == {
        *("--time=9", "--qos=low", "--no-kill", "--gpus-per-node=2", "--nodes=3", "--mem=1G"),
        *("--output=/moved/logs/job-%j.log", "--open-mode=append"),
    }
