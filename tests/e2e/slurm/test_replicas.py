import pytest

from tests.support.replicas import ENDLESS, pids_by_replica, stop_and_check, wait_for_replicas

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_healthy_replicas_train_through_a_kill_a_freeze_and_an_unplugged_node(job):
    job.plant()
    job.submit(*ENDLESS, "cluster.nodes=3", "cluster.spare_nodes=1")
    whole = wait_for_replicas(job, 3, after=0)
    for victim, fault in ((1, "-KILL"), (2, "-STOP"), (1, "unplug")):
        before, host = pids_by_replica(whole), whole["hosts"][victim]
        if fault == "unplug":
            job.cluster("cut", host)
        else:
            job.cluster("on", host, "kill", fault, before[victim][1])
        fewer = wait_for_replicas(job, 2, after=whole["generation"])
        whole = wait_for_replicas(job, 3, after=fewer["generation"])
        del before[victim]
        assert before == pids_by_replica(fewer)
        assert before.items() < pids_by_replica(whole).items()
        assert whole["step"] > fewer["step"]
    assert host not in whole["hosts"]
    job.cluster("heal", host)
    recoveries = stop_and_check(job)["recoveries"]
    assert [(item["cause"], item["action"], item["steps_lost"]) for item in recoveries] == [
        (cause, "replica", 0) for cause in ("worker_died", "hang", "node_lost")
    ]


@pytest.mark.long
def test_kills_in_the_middle_of_a_sum_and_of_a_copy(job):
    job.plant(die_in_sum=[2, 10], die_donating=3)
    job.submit(*ENDLESS, "cluster.nodes=3")
    first, last = wait_for_replicas(job, 3, after=0), wait_for_replicas(job, 3, after=3)
    assert last["pids"][0] == first["pids"][0]
    recoveries = stop_and_check(job)["recoveries"]
    assert [(item["action"], item["rank"]) for item in recoveries] == [
        ("replica", 2),
        ("replica", 4),
    ]
