"""Workers on the cluster sit where the plan says. The GPUs are those of a synthetic tree."""

import os
import sys

import pytest

from tests.rocm.trees import FakeGpu, build_tree

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.slow,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs"),
]


@pytest.fixture
def crossed(tmp_path):
    """The first GPU is near the second half of the CPUs, so that an even split would be wrong."""
    cpus = sorted(os.sched_getaffinity(0))
    half = len(cpus) // 2
    numa_cpus = [cpus[:half], cpus[half:]]
    tree = build_tree(tmp_path / "sys", [FakeGpu(0x10, 1), FakeGpu(0x20, 0)], numa_cpus)
    return [f"cluster.sysfs={tree}", "slurm.gpus_per_node=2"], [{*own} for own in numa_cpus[::-1]]


def affinities(cluster, worker):
    """Those of all its threads."""
    code = "import os, sys\nfor t in os.listdir(sys.argv[1]): print(*os.sched_getaffinity(int(t)))"
    lines = cluster("on", worker["host"], sys.executable, "-c", code, f"/proc/{worker['pid']}/task")
    return {frozenset(map(int, line.split())) for line in lines.splitlines()}


def test_every_thread_of_a_worker_follows_the_plan_in_each_generation(job, crossed):
    overrides, near = crossed
    job.plant(hold_at=2)
    job.submit(*overrides, "cluster.nodes=1", "train.steps=3", "recovery.max_restarts=1")
    for generation in (1, 2):
        job.wait_for("GenerationStarted", generation=generation)
        workers = job.wait_until_held()["workers"]
        assert [affinities(job.cluster, w) for w in workers] == [{frozenset(own)} for own in near]
        if generation == 1:
            job.cluster.kill(workers[0])
    job.release()
    assert job.finish()["state"] == "completed"
    log = (job.dir / "logs/rank-1.log").read_text()
    assert log.count("--- GPU 1, PCI 0000:20:00.0, NUMA node 0, CPUs") == 2


@pytest.mark.long
def test_a_script_is_bound_on_every_node(job, crossed):
    overrides, near = crossed
    (job.folder / "script.py").write_text(
        "import os\nprint('bound', sorted(os.sched_getaffinity(0)))"
    )
    job.submit(*overrides, "run.script=script.py")
    assert job.finish()["state"] == "completed"
    for rank in range(4):
        assert f"bound {sorted(near[rank % 2])}" in (job.dir / f"logs/rank-{rank}.log").read_text()
