import os
import signal

import pytest
import torch

from monarch_slurm import InputError, load_recipe
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.train.dataloader import DatasetLoader, seed_randomness
from monarch_slurm.train.schedule import learning_rate
from monarch_slurm.train.task import load_task
from tests.support.runs import REPOSITORY, SMALL, Experiment

SHAPES = REPOSITORY / "recipes/examples/shapes"
AWKWARD = REPOSITORY / "tests/train/awkward.py"


@pytest.mark.slow
def test_dropout_and_batch_norm_recover_exactly_from_memory_and_from_disk(tmp_path):
    settings = [f"run.task={SHAPES}.py:Shapes", "cluster.procs_per_node=3", "cluster.device=cpu"]
    settings += ["train.steps=60", "checkpoint.every_steps=20", "optimizer.schedule_steps=60"]
    calm, disturbed = (Experiment(tmp_path / n, *settings, recipe=f"{SHAPES}.yaml") for n in "ab")
    assert calm.run().returncode == 0
    assert calm.curve("validation/accuracy")[-1][1] > 0.6
    assert calm.saved_state()["model"]["stages.0.1.num_batches_tracked"] == 60

    disturbed.plant(hold_at=27)
    process = disturbed.start("train.steps=50")
    os.kill(disturbed.wait_until_held(20)["workers"][2]["pid"], signal.SIGKILL)
    disturbed.release()
    assert process.wait(200) == 0
    assert disturbed.run().returncode == 0
    assert [e["source"] for e in disturbed.events("GenerationStarted")] == [
        "disk",
        "memory",
        "disk",
    ]
    disturbed.assert_same_result_as(calm)
    assert disturbed.curve("train/accuracy") == calm.curve("train/accuracy")


def train_plainly(recipe):
    task = load_task(recipe)
    seed_randomness(recipe.run.seed, "model")
    model, loader, size = task.model(), task.batch_loader(), recipe.train.global_batch
    optimizer, state, losses = task.optimizer(model), task.state(model), []
    for step in range(1, recipe.train.steps + 1):
        losses.append(
            task.loss(model, loader.training(range((step - 1) * size, step * size)))["loss"]
        )
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] = learning_rate(recipe.optimizer, step)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            task.after_step(model, step)
    return [loss.item() for loss in losses], model.state_dict(), state


@pytest.mark.slow
@pytest.mark.long
def test_an_awkward_task_matches_a_plain_loop_across_two_layouts(experiment):
    experiment.overrides += [f"run.task={AWKWARD}:Awkward", "task.momentum=0.8", "train.steps=14"]
    experiment.overrides += ["optimizer.schedule_steps=14", "train.global_batch=7"]
    experiment.overrides += ["optimizer.lr=0.025"]
    first = ["cluster.procs_per_node=4", "parallel.shard=2", "train.micro_batch=1", "train.steps=7"]
    assert (result := experiment.run(*first)).returncode == 0, result.stdout + result.stderr
    assert (result := experiment.run()).returncode == 0, result.stdout + result.stderr
    losses, weights, state = train_plainly(load_recipe(SMALL, experiment.overrides))
    assert experiment.losses() == pytest.approx(losses, rel=1e-4)
    assert max(rate for _, rate in experiment.curve("train/learning_rate")) == pytest.approx(0.025)
    saved = experiment.saved_state()
    torch.testing.assert_close(saved["task"], state, atol=1e-4, rtol=0)
    weights["passes"] += 7  # two micro-batches a step, at first
    torch.testing.assert_close(saved["model"], dict(weights), atol=1e-4, rtol=0)

    assert (
        experiment.run("task.size=60", "train.steps=15", "cluster.procs_per_node=1").returncode == 1
    )
    assert "had 48 samples to train on, and now has 57" in experiment.status()["error"]
    assert experiment.status()["recoveries"] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"run.task={AWKWARD}", "names a class"),
        (f"run.task={AWKWARD}:Net", "not a subclass of monarch_slurm.Task"),
        (f"run.task={AWKWARD}:NoLoss", "lacks the method loss"),
        (f"run.task={AWKWARD}:Awkward task.sise=1", "Did you mean task.size"),
        (f"run.task={AWKWARD}:Awkward task.momentum=high", "task.momentum must be a number"),
        (f"run.task={AWKWARD}:Awkward parallel.tensor=2", "built-in language model only"),
        ("task.size=1", "none is set"),
        ("parallel.tensor=4 cluster.procs_per_node=4", r"must divide model.kv_heads \(2\)"),
    ],
)
def test_mistakes_are_refused_before_the_start(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        check_launch(load_recipe(SMALL, [f"run.dir={tmp_path}", *settings.split()]), 1)


def test_an_epoch_visits_each_sample_once_and_none_that_is_held_out():
    recipe = load_recipe(SMALL, ["data.validation_fraction=0.2"])
    loader = DatasetLoader(recipe, range(25), None, list)
    first, second = loader.training(range(20)), loader.training(range(20, 40))
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    assert loader.validation(range(loader.validation_count)) == list(range(20, 25))
    with pytest.raises(InputError, match="not a loader or a stream"):
        DatasetLoader(recipe, iter(range(9)), None, list)


def test_a_dataclass_is_built_with_its_options():
    settings = [f"run.task={AWKWARD}:Derived", "task.size=9"]
    task = load_task(load_recipe(SMALL, [*settings, "task.width=4"]))
    assert (task.hidden, task.size) == (8, 9)
    with pytest.raises(InputError, match=r"needs task\.width"):
        load_task(load_recipe(SMALL, settings))


def test_parameters_of_init_are_options_with_types(tmp_path):
    (tmp_path / "typed.py").write_text(
        "from monarch_slurm import Task\n"
        "class Typed(Task):\n"
        "    model = dataset = loss = print\n"
        "    def __init__(self, width: int, augment=True, scale: int | float = 1):\n"
        "        self.seen = width, augment, scale\n"
    )
    options = ["task.width=128", "task.augment=false", "task.scale=0.5"]
    task = load_task(load_recipe(SMALL, [f"run.task={tmp_path}/typed.py:Typed", *options]))
    assert task.seen == (128, False, 0.5)
