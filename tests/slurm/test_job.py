"""Successors, grace times and exclusions, also with later releases of Slurm than the cluster's."""

import time

import pytest

from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob, carried_options, choose_excluded

JOB = """JobId=7 JobName=train
   Priority=1 Nice=0 Account=(null) QOS=low
   Requeue=1 Restarts=0 BatchFlag=1 Reboot=0 ExitCode=0:0
   Partition=gpu AllocNode:Sid=login:1
   NumNodes=2 NumCPUs=8 NumTasks=2 CPUs/Task={cpus} ReqB:S:C:T=0:0:*:*
   {lines}
"""


@pytest.fixture
def carried(monkeypatch):
    def carried(lines, cpus=1, **variables):
        monkeypatch.setattr(commands, "call", lambda _: JOB.format(lines=lines, cpus=cpus))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return carried_options("7", 2, RunDir("run"))

    return carried


@pytest.mark.parametrize(
    ("sharing", "option"),
    [
        ("OverSubscribe=OK", []),  # up to 25.11
        ("OverSubscribe=NO", ["--exclusive"]),
        ("OverSubscribe=USER", ["--exclusive=user"]),
        ("OverSubscribe=NO Exclusive=NO", []),  # 26.05
        ("OverSubscribe=NO Exclusive=NODE", ["--exclusive"]),
        ("OverSubscribe=NO Exclusive=MCS", ["--exclusive=mcs"]),
        ("OverSubscribe=NO Exclusive=TOPO", ["--exclusive=topo"]),
    ],
)
def test_a_successor_takes_whole_nodes_only_if_the_job_did(carried, sharing, option):
    words = carried(f"{sharing} Contiguous=0 Licenses=(null) LicensesAlloc=(null) Network=(null)")
    assert [word for word in words if word.startswith("--exclusive")] == option


def test_a_successor_never_asks_for_cpus_by_task_and_by_gpu(carried):
    def cpus(words):
        return [word for word in words if word.startswith("--cpus-per")]

    by_default = "CpusPerTres=gres/gpu:4"  # a partition's DefCpuPerGPU shows here too
    assert cpus(carried(by_default)) == []
    assert cpus(carried(by_default, cpus=7)) == ["--cpus-per-task=7"]
    assert cpus(carried(by_default, SLURM_CPUS_PER_GPU="4")) == ["--cpus-per-gpu=4"]


@pytest.mark.parametrize(("plugin", "left"), [("partition_prio", 20), ("qos", 110)])
def test_the_grace_time_of_a_job_without_a_time_limit_has_an_end(monkeypatch, plugin, left):
    answers = {
        "squeue": "7|7|test|RUNNING|0|1|0|UNLIMITED|UNLIMITED|990|NONE|900|None|\n",
        "scontrol show job 7": JOB.format(lines="", cpus=1),
        "scontrol show config": f"PreemptType             = preempt/{plugin}\n",
        "scontrol show partition gpu": "DefaultTime=NONE ExclusiveUser=NO GraceTime=30 Hidden=NO",
        "sacctmgr -nP show qos low": "00:02:00\n",
    }

    def call(arguments, env=None):
        return next(text for key, text in answers.items() if " ".join(arguments).startswith(key))

    monkeypatch.setattr(commands, "call", call)
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert SlurmJob("7", None, 0, 2).info().seconds_left == left


def test_exclusion_keeps_the_users_nodes_and_leaves_room_to_schedule():
    partition = list("abcdefg")
    assert choose_excluded(list("abcd"), ["g", "a"], partition, needed=2) == ["g", "d", "c"]
    assert choose_excluded(["a"], [], partition, needed=7) == []
