"""`train.epochs`, which a launch turns into steps, and the other notes on a run's length."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest

from monarch_slurm import InputError, Recipe, load_recipe
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Manifest, Position
from monarch_slurm.cli import main
from monarch_slurm.errors import NewerFormatError
from monarch_slurm.launch import rehearse
from monarch_slurm.launch.record import LaunchRecord
from monarch_slurm.launch.run_after import check_queued_launch
from monarch_slurm.launch.sweep import plan_sweep
from monarch_slurm.recipe import Phase, TrainSection
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.recipe.phases import mixture_starts, step_reaching
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import events
from monarch_slurm.train.dataloader import BatchPlan, DatasetLoader
from tests.support.launches import check, commit, end, start, stopped
from tests.support.runs import SMALL

TASK = """
import monarch_slurm

class Numbers(monarch_slurm.Task):
    count = 50
    def model(self): pass
    def loss(self, model, batch): pass
    def dataset(self): return range(self.count) if self.count else 1 / 0
"""


@pytest.fixture(autouse=True)
def hundred_samples(elsewhere):
    Path("a.txt").write_text("sixteen letters." * 100 + ".")


def settings(*overrides):
    return "train.global_batch=8", "data.validation_fraction=0", *overrides


def batches(recipe):
    plan = BatchPlan(recipe, ParallelDims(1, 1, 1), 1)
    return [plan.batch(step) for step in range(1, recipe.train.steps + 1)]


def completed(name, *overrides):
    """A run that has trained all its steps."""
    rundir, journal = start(name, None, *settings(*overrides))
    done = batches(StoredRecipe.read(rundir).recipe)
    journal.append(commit(rundir, len(done)))
    path = Checkpoint.at(rundir, len(done), 1).path
    position = Position(step=len(done), samples=done[-1].stop)
    replace(Manifest.read(path), position=position).write(path)
    journal.append(events.Finished(state="completed"))


@pytest.mark.parametrize(
    ("epochs", "steps", "samples"), [(1, 13, 100), (2, 25, 200), (0.29, 4, 29), (1e-5, 1, 1)]
)
def test_the_run_ends_on_the_last_sample_of_its_epochs(epochs, steps, samples, capsys):
    recipe = check("run", *settings(f"train.epochs={epochs}")).stored.recipe
    assert recipe.train.steps == recipe.optimizer.schedule_steps == steps
    assert [number for batch in batches(recipe) for number in batch] == [*range(samples)]
    assert f"is {steps} steps, with 100 samples an epoch" in capsys.readouterr().err


def test_raising_it_trains_on_from_the_next_sample(capsys):
    completed("run", "train.epochs=1")
    assert main(["resume", "run"]) == 0
    assert "Raise train.epochs to train on" in capsys.readouterr().out
    assert check("run", *settings("train.epochs=1")).stored.recipe.train.steps == 13
    with pytest.raises(InputError, match=r"is 0\.9, but .* has already reached epoch 1\."):
        check("run", *settings("train.epochs=0.9"))

    # These batches are planned from step 0, as after a recovery from an earlier checkpoint.
    longer = check("run", *settings("train.epochs=2")).stored.recipe
    assert [len(batch) for batch in batches(longer)] == ([8] * 12 + [4]) * 2
    assert [number for batch in batches(longer) for number in batch] == [*range(200)]
    assert longer.optimizer.schedule_steps == 13
    by_steps = check("run", *settings("train.steps=14")).stored.recipe
    assert batches(by_steps)[-2:] == [range(96, 100), range(100, 108)]


def test_a_last_batch_that_was_not_reached_becomes_whole_again():
    stopped("run", *settings("train.epochs=1"))
    assert {*map(len, batches(check("run", *settings("train.epochs=2")).stored.recipe))} == {8}


@pytest.mark.parametrize("seed", range(40))
def test_the_steps_follow_the_phases_and_earlier_short_batches(seed):
    choose = random.Random(seed)
    phases = {
        step: Phase(
            global_batch=choose.choice([None, 3, 11]),
            skip_samples=choose.choice([None, 2, 30]),
            mixture={"a": 1},
        )
        for step in choose.sample(range(1, 12), 3)
    }
    shorts = {step: choose.randint(1, 2) for step in choose.sample(range(1, 12), 2)}
    train = TrainSection(steps=99, global_batch=5, short_batches=[*map(list, shorts.items())])
    recipe, total = Recipe(train=train, phases=phases), choose.randint(1, 120)
    expected, used, size = [], 0, 5
    for step in range(1, 100):
        phase = phases.get(step, Phase())
        first, size = used + (phase.skip_samples or 0), phase.global_batch or size
        expected.append(range(first, used := first + shorts.get(step, size)))
    assert batches(recipe) == expected
    trained = [count for batch in expected if (count := sum(number < total for number in batch))]
    assert step_reaching(recipe, total, 0, 0) == (len(trained), trained[-1] if trained else 0)
    ends = [0, *(batch.stop for batch in expected)]
    for at in (0, 4, 12):
        assert mixture_starts(recipe, at, ends[at]) == {step: ends[step - 1] for step in phases}


@pytest.mark.parametrize("size", range(2, 16))
def test_a_short_batch_gives_no_rank_a_single_sample(size):
    """Batch norm would fail on it, in the run's very last step."""
    recipe = Recipe(train=TrainSection(global_batch=16, short_batches=[[1, size]]))
    plan = BatchPlan(recipe, ParallelDims(2, 2, 1), 4)
    passes = [plan.training(1, rank, [0, 1]) for rank in range(4)]
    assert [number for (own,) in passes for number in own.numbers] == [*range(size)]
    assert all(2 <= len(own.to_read) <= 4 for (own,) in passes)


def test_an_epoch_of_a_mixture_has_the_samples_of_all_its_sources(capsys):
    Path("b.txt").write_text("and sixteen more" * 20 + ".")
    mixture = "data.files=[]", "data.mixture.a.txt=1", "data.mixture.b.txt=1"
    recipe = check("run", *settings("train.epochs=1", *mixture)).stored.recipe
    assert batches(recipe)[-1].stop == 120
    assert f"a.txt 0.60, {Path.cwd()}/b.txt 3.00." in capsys.readouterr().err


def test_a_task_is_counted_at_launch_and_again_by_the_workers():
    Path("numbers_task.py").write_text(TASK)
    task = "run.task=numbers_task.py:Numbers", "train.global_batch=8", "train.epochs=2"
    recipe = check("run", *task, "data.validation_fraction=0.1").stored.recipe
    assert (recipe.train.steps, batches(recipe)[-1].stop) == (12, 90)
    assert DatasetLoader(recipe, range(50), None, list).per_epoch == 45
    with pytest.raises(InputError, match=r"had 45 samples .* now has 54"):
        DatasetLoader(recipe, range(60), None, list)
    with pytest.raises(InputError, match=r"ZeroDivisionError.*set train\.steps instead"):
        check("run", *task, "task.count=0")


def test_it_counts_the_samples_of_the_run_that_it_starts_from():
    completed("first", "train.epochs=1")
    second = settings("run.start_from=first", "train.epochs=1.5", "train.global_batch=20")
    train = check("second", *second).stored.recipe.train
    assert (train.steps, train.short_batches) == (16, [[16, 10]])
    with pytest.raises(InputError, match="that run had other data"):
        check("second", *second, "model.seq_len=8")


def test_steps_and_epochs_replace_each_other():
    Path("epochs.yaml").write_text(f"base: {SMALL}\ntrain: {{epochs: 3}}\n")
    recipe = load_recipe("epochs.yaml")
    assert recipe.train.epochs == load_recipe(recipe).train.epochs == 3
    for source in ("epochs.yaml", recipe):
        train = load_recipe(source, ["train.steps=5"]).train
        assert (train.steps, train.epochs) == (5, None)
    assert load_recipe("epochs.yaml", ["train.steps=5", "train.epochs=2"]).train.epochs == 2
    Path("both.yaml").write_text("train:\n  epochs: 3\n  steps: 5\n")
    with pytest.raises(InputError, match=r"both\.yaml:2: train\.epochs and train\.steps are both"):
        load_recipe("both.yaml")
    with pytest.raises(InputError, match=r"a run\.script has its own loop"):
        load_recipe("epochs.yaml", ["run.script=train.py"])


def test_a_warm_up_that_takes_much_of_the_run_is_pointed_out(capsys):
    check("run", *settings("train.epochs=1", "optimizer.warmup_steps=100"))
    note = capsys.readouterr().err
    assert "reaches 13% of optimizer.lr" in note and "optimizer.warmup_steps=2." in note
    Path("plain.yaml").write_text("data: {files: a.txt}\nmodel: {seq_len: 16}\ntrain: {steps: 150}")
    assert main(["submit", "plain.yaml", "--dry-run"]) == 0
    assert "the default warm-up takes 100 of the run's 150 steps" in capsys.readouterr().err
    check("run", "train.steps=150", "optimizer.warmup_steps=100")
    assert "warm-up" not in capsys.readouterr().err
    check("run", "train.steps=1", "optimizer.warmup_steps=1")  # no shorter one could be advised
    assert "warm-up" not in capsys.readouterr().err


def test_a_reference_to_the_steps_is_refused_as_they_are_not_known_yet():
    for reference in ("optimizer.schedule_steps=${train.steps}", "train.eval_every=${.steps}"):
        assert load_recipe(SMALL, [reference, "train.epochs=2", "train.steps=7"])
        with pytest.raises(InputError, match=r"refers to train\.steps, which train\.epochs"):
            load_recipe(SMALL, [reference, "train.epochs=2"])
    assert load_recipe(SMALL, [r"run.name=\${train.steps}", "train.epochs=2"])


def test_a_resume_that_ends_before_its_schedule_is_pointed_out(capsys):
    stopped("run", *settings("train.epochs=3"))
    check("run", *settings("train.epochs=3"))
    assert "schedule" not in capsys.readouterr().err
    larger = settings("train.epochs=3", "phases.11.global_batch=32")
    assert check("run", *larger).stored.recipe.optimizer.schedule_steps == 38
    assert "set optimizer.schedule_steps=17." in capsys.readouterr().err
    check("run", *larger, "optimizer.schedule_steps=17")
    assert "learning rate" not in capsys.readouterr().err


def test_a_branch_counts_on_from_where_its_own_checkpoint_stands():
    completed("first", "train.epochs=1")
    second = settings("run.start_from=first", "train.epochs=1.5", "train.global_batch=20")
    launch = check("second", *second)
    launch.claim().append(events.Finished(state="stopped"))
    again = check("second", *settings("train.epochs=1.5", "train.global_batch=20"))
    assert again.stored.recipe.train == launch.stored.recipe.train


def test_a_sweep_takes_up_only_the_completed_members_whose_epochs_were_raised():
    completed("sweep/seed-1", "train.epochs=1", "run.seed=1")
    completed("sweep/seed-2", "train.epochs=2", "run.seed=2")
    overrides = settings("run.dir=sweep", "data.files=a.txt", "train.epochs=2")
    planned = plan_sweep(SMALL, {"run.seed": [1, 2, 3]}, overrides, None)
    due = {launch.rundir.path.name: launch.stored.recipe.train.steps for _, launch in planned.due}
    assert due == {"seed-1": 26, "seed-3": 25}


def test_it_can_wait_for_a_run_but_not_for_the_checkpoint_that_it_counts_from():
    parent, journal = start("parent", None, *settings())
    waits = settings("run.dir=sequel", "run.after=parent", "data.files=a.txt", "train.epochs=2")
    assert check_queued_launch(load_recipe(SMALL, waits), 1).stored.recipe.train.steps == 25
    sequel = load_recipe(SMALL, [*waits, "run.start_from=parent", "train.global_batch=60"])
    with pytest.raises(InputError, match="parent has not ended yet"):
        check_queued_launch(sequel, 1)
    journal.append(commit(parent, 10))
    end(parent, "completed")
    assert check_queued_launch(sequel, 1).stored.recipe.train.steps == 12


def test_a_rehearsal_has_its_own_steps():
    trained = []

    def train(recipe):
        trained.append(check_queued_launch(recipe, 1).stored.recipe)

    overrides = settings("run.dir=run", "data.files=a.txt", "train.epochs=1")
    rehearse.rehearse(load_recipe(SMALL, overrides), train)
    assert [len(batch) for batch in batches(trained[0])] == [8] * rehearse.STEPS


@pytest.mark.parametrize(
    ("name", "read"), [("recipe.json", StoredRecipe.read), ("launch.json", LaunchRecord.latest)]
)
def test_a_release_that_would_ignore_the_epochs_refuses_the_run(name, read):
    """Release 0.2.0 reads format 1. It would drop the keys that it lacks, and train on."""
    rundir, _ = start("run", None, *settings("train.epochs=1"))
    (path,) = rundir.path.rglob(name)
    content = json.loads(path.read_text())
    assert content["format"] == 2 and read(rundir).recipe.train.epochs == 1
    path.write_text(json.dumps(content | {"format": 3}))
    with pytest.raises(NewerFormatError):
        read(rundir)
