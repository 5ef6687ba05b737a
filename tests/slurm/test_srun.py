"""The allocations that srun can start agents in, and the CPUs that it gives them."""

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.srun import check_allocation, srun_options
from tests.support.runs import SMALL


@pytest.mark.parametrize(
    "variable",
    ["SLURM_GPUS_PER_TASK=1", "SLURM_TRES_PER_TASK=cpu=7,gres/gpu=1", "SLURM_NTASKS_PER_GPU=1"],
)
def test_gpus_that_are_divided_among_a_nodes_tasks_are_refused(monkeypatch, variable):
    monkeypatch.setenv("SLURM_NTASKS", "17")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "1,8(x2)")
    check_allocation()
    monkeypatch.setenv(*variable.split("=", 1))
    with pytest.raises(InputError, match="--gpus-per-node"):
        check_allocation()


def test_the_agent_gets_the_cpus_of_all_the_tasks_of_its_node(monkeypatch):
    job = {"NTASKS": "16", "TASKS_PER_NODE": "8(x2)", "CPUS_PER_TASK": "7", "THREADS_PER_CORE": "1"}
    for name, value in (job | {"JOB_CPUS_PER_NODE": "112(x2)"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "--cpus-per-task=56" in srun_options(load_recipe(SMALL).slurm, RunDir("run"), 2)
