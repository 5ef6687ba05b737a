"""A task says how it is exported, and a model of transformers or peft needs no such method."""

import os
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from monarch_slurm import load_recipe
from monarch_slurm.cli import main
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.task_export import record_how_to_export
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe import Recipe
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.train.step import build_engine
from monarch_slurm.train.task import load_task
from tests.models import exported_tasks
from tests.models.hf_workers import save
from tests.models.published import TOKENS, theirs, transformers
from tests.support.hf_models import small_model
from tests.support.runs import Experiment

pytestmark = pytest.mark.slow

SETTINGS = ["cluster.device=cpu", "cluster.procs_per_node=1", "train.global_batch=4"]
SETTINGS += ["optimizer.lr=0.02", "optimizer.warmup_steps=0", "train.steps=3"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Trains a task in this process, and returns its engine."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mesh = init_mesh(dist.HashStore(), ParallelDims(1, 1), 0, torch.device("cpu"), timedelta(1))

    def trained(name, *settings):
        own = [f"run.task={exported_tasks.__name__}:{name}", f"run.dir={tmp_path}/run"]
        launch = check_launch(
            load_recipe(Recipe(), [*own, "run.freeze=false", *SETTINGS, *settings]), 1
        )
        launch.claim()
        engine = build_engine(recipe := launch.stored.recipe, load_task(recipe), mesh)
        record_how_to_export(engine.task, engine.model)
        engine.initialize()
        for step in (1, 2, 3):
            engine.step(step, engine.read(step))
        save(engine, launch.rundir, 3)
        engine.model.eval()
        return engine

    yield trained
    dist.destroy_process_group()


def export(tmp_path, name, *options):
    """The folder, or None if the export was refused."""
    status = main(["checkpoint", "export", f"{tmp_path}/run", f"{tmp_path}/{name}", *options])
    assert (tmp_path / name).exists() == (status == 0)
    return None if status else tmp_path / name


def test_a_tasks_own_export_gets_the_saved_model_and_state(tmp_path, train):
    engine = train("Averaged")
    expected = {"average": engine.task.average, **engine.model.state_dict()}
    written = torch.load(export(tmp_path, "out") / "average.pt")
    torch.testing.assert_close(written, expected, rtol=0, atol=0)
    rounded = torch.load(export(tmp_path, "rounded", "--dtype", "bf16") / "average.pt")
    assert torch.equal(rounded["0.weight"], expected["0.weight"].bfloat16())
    assert os.listdir(export(tmp_path, "bare", "--no-code")) == ["model.safetensors"]
    assert export(tmp_path, "adapter", "--adapter") is None


def test_the_export_of_any_other_task_runs_none_of_its_code(tmp_path, train, monkeypatch):
    train("Plain")
    monkeypatch.delattr(exported_tasks, "Plain")
    assert os.listdir(export(tmp_path, "out")) == ["model.safetensors"]


def test_a_model_that_no_longer_fits_the_checkpoint_is_refused(
    tmp_path, train, monkeypatch, capsys
):
    train("Averaged")
    smaller = torch.nn.Sequential(torch.nn.Linear(4, 4))
    monkeypatch.setattr(exported_tasks.Averaged, "model", lambda _: smaller)
    assert export(tmp_path, "out") is None
    assert "does not fit the task's model: model.1." in capsys.readouterr().err


@pytest.mark.parametrize("adapters", ["none", "wrapped", "injected", "added"])
def test_a_model_of_transformers_or_peft_is_exported_as_a_loadable_folder(
    tmp_path, train, adapters
):
    peft = pytest.importorskip("peft")
    expected = train("Language", f"task.adapters={adapters}").model(TOKENS).logits
    base = small_model("qwen3_moe", tie_word_embeddings=True)
    assert (base(TOKENS).logits - expected).abs().max() > 0.1
    out = export(tmp_path, "out")
    torch.testing.assert_close(theirs(out)(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<|end|>"
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    adapter = export(tmp_path, "adapter", "--adapter")
    assert bool(adapter) == (adapters == "wrapped")
    if adapter:
        logits = peft.PeftModel.from_pretrained(base, adapter)(TOKENS).logits
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_a_run_is_exported_by_its_frozen_code_unless_the_live_code_is_asked_for(tmp_path):
    code = Path(shutil.copy(exported_tasks.__file__, tmp_path / "task.py"))
    code.write_text(code.read_text().replace("from tests.support", "# "))
    (recipe := tmp_path / "recipe.yaml").write_text("run: {task: 'task.py:Averaged'}")
    run = Experiment(tmp_path, *SETTINGS, recipe=recipe)
    assert run.run().returncode == 0
    code.write_text(code.read_text().replace("average.pt", "renamed.pt"))
    for name, options in {"average.pt": [], "renamed.pt": ["--new-code"]}.items():
        result = run.cli("checkpoint", "export", run.dir, out := tmp_path / name[:-3], *options)
        assert (result.returncode, os.listdir(out)) == (0, [name]), result.stderr
        assert torch.equal(torch.load(out / name)["average"], run.saved_state()["task"]["average"])
