"""The choice between GPUs and CPUs."""

import pytest

from monarch_slurm import InputError
from monarch_slurm.recipe import ClusterSection
from monarch_slurm.train.devices import choose_device


def test_gpus_are_used_where_found_and_required_where_asked_for():
    auto = ClusterSection()
    assert choose_device(auto, {"a": 8, "b": 8}, job_has_gpus=False) == ("cuda", 8)
    assert choose_device(auto, {"a": 0}, job_has_gpus=False) == ("cpu", 1)
    assert choose_device(ClusterSection(device="cpu"), {"a": 8}, job_has_gpus=True) == ("cpu", 1)
    for cluster, gpus, job_has_gpus, message in [
        (auto, {"a": 0}, True, "no GPU on a"),
        (auto, {"a": 8, "b": 0}, False, "no GPU on b"),
        (ClusterSection(device="gpu"), {"a": 0}, False, "no GPU on a"),
        (ClusterSection(procs_per_node=4), {"a": 2}, False, "has only 2"),
    ]:
        with pytest.raises(InputError, match=message):
            choose_device(cluster, gpus, job_has_gpus=job_has_gpus)
