"""Training on the GPUs of two nodes. The test cluster's hosts all see the same devices."""

import pytest

from tests.e2e.slurm.conftest import SlurmExperiment
from tests.e2e.slurm.test_recovery_in_job import IN_PLACE, answers, assert_never_left_memory

pytestmark = [pytest.mark.gpu(needs=2), pytest.mark.slurm, pytest.mark.slow]

HSDP = ["cluster.device=gpu", "slurm.gpus_per_node=2", "parallel.strategy=hsdp"]


def test_two_nodes_with_gpus_lose_a_worker_and_end_bit_for_bit(job):
    settings = [*IN_PLACE, *HSDP, "train.deterministic=true", "train.steps=30"]
    undisturbed = SlurmExperiment(job.folder / "undisturbed", job.cluster)
    undisturbed.submit(*settings)
    job.plant(pause_at=[25], step_seconds=0.2)  # long enough for snapshots to be taken
    job.submit(*settings)
    workers = job.paused_at(25)["workers"]
    assert len({worker["host"] for worker in workers}) == 2
    job.cluster.kill(workers[3])
    job.go_on(25)
    undisturbed.wait_for("Completed")
    assert answers(job.finish()) == [("worker_died", "restart")]
    resumed = job.events("GenerationStarted")[-1]
    assert (resumed["device"], resumed["step"] > 0) == ("cuda", True)
    assert_never_left_memory(job)
    job.assert_same_result_as(undisturbed)
