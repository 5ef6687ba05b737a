"""Tracing runs in a child process, and a launch does without it if it must."""

import contextvars
import subprocess
import sys

import psutil
import pytest

from monarch_slurm.launch.sweep import plan_sweep
from monarch_slurm.planning import traces
from monarch_slurm.planning.planner import layout_notes, with_planned_layout
from monarch_slurm.planning.traces import UntraceableError, model_sizes, shared_tracer
from monarch_slurm.recipe.schema import ParallelSection
from tests.planning.llama3 import load
from tests.support.runs import REPOSITORY, SMALL

PLANS_WITH_A_TENSOR_GROUP = """
import sys, psutil
from monarch_slurm.planning.planner import with_planned_layout
from tests.planning.llama3 import load

planned = with_planned_layout(load("llama3_8b", "model.layers=2 train.global_batch=1"), 1)
print(planned.parallel.tensor, "torch" in sys.modules, psutil.Process().children())
"""


@pytest.mark.slow
def test_planning_leaves_neither_torch_nor_a_process_behind():
    command = [sys.executable, "-c", PLANS_WITH_A_TENSOR_GROUP]
    assert subprocess.check_output(command, cwd=REPOSITORY, text=True) == "8 False []\n"


@pytest.fixture
def without_torch(tmp_path, monkeypatch):
    """Calls a function as on a login node that lacks torch, and with no tracer shared yet."""
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")
    monkeypatch.syspath_prepend(tmp_path)
    return contextvars.Context().run


def test_a_launch_that_cannot_trace_gets_the_default_layout_and_a_note(without_torch):
    planned = without_torch(with_planned_layout, load("llama3_70b"), 16)
    assert planned.parallel == ParallelSection(strategy="fsdp", tensor=1)
    [note] = without_torch(layout_notes, planned, 16)
    assert "without a check of its memory" in note and "No module named torch" in note


def test_a_resume_that_cannot_trace_keeps_its_layout(without_torch):
    kept = ParallelSection(strategy="hsdp", shard=4, tensor=2)
    assert without_torch(with_planned_layout, load("llama3_70b"), 16, kept).parallel == kept


def test_the_members_of_a_sweep_share_their_traces(without_torch, tmp_path, monkeypatch):
    """Without torch each request starts a process, so the starts count the distinct requests."""
    starts, start = [], traces._TracerProcess._start
    monkeypatch.setattr(traces._TracerProcess, "_start", lambda own: starts.append(1) or start(own))
    (text := tmp_path / "a.txt").write_text("some text " * 100)
    overrides = [f"run.dir={tmp_path}/sweep", f"data.files={text}"]
    overrides += ["cluster.device=gpu", "cluster.gpu=mi300x"]
    grid = {"optimizer.lr": [0.1, 0.2], "optimizer.warmup_steps": [1, 2]}
    assert len(without_torch(plan_sweep, SMALL, grid, overrides, None).due) == 4
    assert len(starts) == 1


@pytest.mark.slow
@pytest.mark.long
def test_a_tracer_that_is_killed_is_an_error_and_the_next_request_gets_a_new_one():
    @shared_tracer()
    def kill_between_requests():
        others = psutil.Process().children()
        assert model_sizes(load("llama3_8b")).parameters == 8_030_261_248
        [tracer] = set(psutil.Process().children()) - set(others)
        tracer.kill()
        with pytest.raises(UntraceableError, match="ended with status -9"):
            model_sizes(load("llama3_8b", "model.layers=2"))
        assert model_sizes(load("llama3_70b")).parameters == 70_553_706_496

    contextvars.Context().run(kill_between_requests)
