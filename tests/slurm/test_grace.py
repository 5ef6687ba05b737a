"""How long a preempted job has to save, by the site's settings."""

import pytest

from monarch_slurm.slurm import commands, grace

PARTITIONS = [
    {"PartitionName": "main", "Default": "YES", "PreemptMode": "REQUEUE", "GraceTime": "120"},
    {"PartitionName": "cheap", "PreemptMode": "GANG,REQUEUE", "GraceTime": "0"},
    {"PartitionName": "safe", "PreemptMode": "OFF", "GraceTime": "0"},
]


@pytest.mark.parametrize(
    ("preempt_type", "options", "seconds", "source"),
    [
        ("partition_prio", {}, 120, "GraceTime of partition main"),
        ("partition_prio", {"partition": "cheap"}, 45, "KillWait"),
        ("partition_prio", {"partition": "safe"}, None, "not ended"),
        ("partition_prio", {"partition": "safe,main,cheap"}, 45, "cheap"),
        ("partition_prio", {"partition": "typo"}, 30, "no partition typo"),
        ("none", {}, None, "not ended"),
        ("qos", {"qos": "low"}, 300, "QOS low"),
        ("qos", {"qos": "typo"}, 30, "no QOS typo"),
        ("qos", {}, 30, "slurm.qos"),
    ],
)
def test_the_grace_time_of_a_request(monkeypatch, preempt_type, options, seconds, source):
    config = {"PreemptType": f"preempt/{preempt_type}", "KillWait": "45"}
    monkeypatch.setattr(grace, "read_config", lambda: config)
    monkeypatch.setattr(grace, "read_partitions", lambda: PARTITIONS)
    monkeypatch.setattr(commands, "qos_grace_seconds", {"low": 300}.get)
    found = grace.ask_grace_time(options)
    assert found.seconds == seconds and source in found.source


def test_without_slurm_its_default_is_assumed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    found = grace.ask_grace_time({})
    assert found.seconds == 30 and found.source.startswith("assumed")
