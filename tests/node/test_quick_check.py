import os
import sys

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.node import health_check
from monarch_slurm.node.versions import cpu_only_torch_problem, read_versions, torch_build
from monarch_slurm.rundir import RunDir
from tests.support.runs import TINY


def test_a_node_must_see_the_run_directory(tmp_path):
    recipe = load_recipe(TINY, [f"run.dir={tmp_path}", "cluster.device=cpu"])
    assert "does not see" in health_check.quick_check(recipe)
    RunDir(tmp_path).create()
    assert health_check.quick_check(recipe) is None
    assert list(RunDir(tmp_path).control.iterdir()) == []


def test_a_node_needs_its_gpus_and_right_answers_from_all(tmp_path):
    assert health_check.judge_gpus([None, None]) is None
    assert health_check.judge_gpus([]) is None
    assert health_check.judge_gpus([None, "wrong"]) == "GPU 1: wrong"
    assert "it has no" in health_check.kfd_problem(tmp_path / "kfd")


@pytest.mark.parametrize(
    ("fault", "seconds", "expected"),
    [
        ("print('Memory access fault', flush=True); os.kill(os.getpid(), 9)", 60, "access fault"),
        ("time.sleep(999)", 0.1, "did not end"),
    ],
)
def test_a_gpu_process_that_dies_or_hangs_makes_the_node_unfit(tmp_path, fault, seconds, expected):
    (tmp_path / "sitecustomize.py").write_text(f"import os, time\n{fault}\n")
    assert expected in health_check.multiply_on_gpus({"PYTHONPATH": str(tmp_path)}, seconds)


@pytest.mark.slow
def test_the_multiply_tells_one_wrong_value(monkeypatch):
    import torch

    from monarch_slurm.node.gpu_probe import check_matmul

    assert check_matmul(torch.device("cpu")) is None
    sound = torch.Tensor.cpu

    def flawed(tensor):
        tensor[3, 5] += 1
        return sound(tensor)

    monkeypatch.setattr(torch.Tensor, "cpu", flawed)
    assert check_matmul(torch.device("cpu")).startswith("1 of 262144 values")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
    assert health_check.multiply_on_gpus(hidden) is None


def python_with_torch(folder, hip):
    """A synthetic torch, which fails if it is imported."""
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").write_text("raise SystemExit(1)\n")
    (folder / "torch/version.py").write_text(
        f"__version__ = '2.9.0'\ncuda: Optional[str] = None\nhip: Optional[str] = {hip!r}\n"
    )
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python


def test_only_a_gpu_request_with_a_cpu_only_torch_is_flagged(tmp_path):
    def problem(python, *more):
        settings = [f"slurm.python={python}", "slurm.gpus_per_node=8", "cluster.device=auto", *more]
        return cpu_only_torch_problem(load_recipe(TINY, settings))

    cpu, rocm = python_with_torch(tmp_path / "c", None), python_with_torch(tmp_path / "r", "6.4.1")
    assert "(2.9.0) is a CPU-only build" in problem(cpu)
    assert problem(cpu, "slurm.gpus_per_node=null", "slurm.extra.gres=gpu:4")
    assert torch_build(str(rocm)).hip == "6.4.1"
    assert problem(rocm) is None
    assert problem(tmp_path / "only-on-the-nodes") is None
    for other in ("slurm.gpus_per_node=null", "cluster.device=cpu", "slurm.container=a.sif"):
        assert problem(cpu, other) is None


def test_the_driver_is_read_from_sysfs(tmp_path):
    recipe = load_recipe(TINY, [f"cluster.sysfs={tmp_path}"])
    assert read_versions(recipe)["amdgpu"] is None
    (tmp_path / "module/amdgpu").mkdir(parents=True)
    assert read_versions(recipe)["amdgpu"] == "in-kernel"
    (tmp_path / "module/amdgpu/version").write_text("6.12.12\n")
    assert read_versions(recipe)["amdgpu"] == "6.12.12"
