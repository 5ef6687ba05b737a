"""What later releases of Slurm than the test cluster's print, and what we make of it."""

import time
from types import SimpleNamespace

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.agent import agent as duty
from monarch_slurm.agent.takeover import Poll
from monarch_slurm.launch.record import BatchFile
from monarch_slurm.launch.sbatch_file import with_changes
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob, carried_options
from monarch_slurm.slurm.srun import check_allocation, srun_options
from tests.support.runs import SMALL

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


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("cluster.nodes=4", {"--gpus=mi300x:8", "--cpus-per-gpu=2", "--mem-per-gpu=9"}),
        ("slurm.gpus_per_node=1", {"--gpus-per-node=1", "--cpus-per-gpu=2", "--mem-per-gpu=9"}),
        ("slurm.extra.mem=5G", {"--gpus=mi300x:4", "--cpus-per-gpu=2", "--mem=5G"}),
        (
            "slurm.extra.cpus-per-task=3",
            {"--gpus=mi300x:4", "--cpus-per-task=3", "--mem-per-gpu=9"},
        ),
    ],
)
def test_a_change_given_to_resume_replaces_the_options_that_it_contradicts(change, expected):
    kept = BatchFile("script.sh", ["--gpus=mi300x:4", "--cpus-per-gpu=2", "--mem-per-gpu=9"], [])
    before = load_recipe(SMALL, ["cluster.nodes=2"])
    options = with_changes(kept, before, load_recipe(before, [change]), RunDir("run")).options
    assert {word for word in options if word.startswith(("--gpus", "--cpus", "--mem"))} == expected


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


@pytest.mark.slow
def test_agents_without_a_majority_stay_within_slurms_rate_limit(monkeypatch):
    """Here the lowest survivor never ends the job, so each of the others gets its turn."""
    survivors = range(600, 700)

    def time_of_first_call(node):
        now = 0

        def sleep(seconds):
            nonlocal now
            now += seconds

        def poll(nodes):
            return Poll({other: "waiting" for other in nodes if other in survivors})

        monkeypatch.setattr(duty, "time", SimpleNamespace(monotonic=lambda: now, sleep=sleep))
        agent = duty.Agent.__new__(duty.Agent)
        history = SimpleNamespace(job_epoch=1, lost_nodes=[])
        vars(agent).update(
            _rundir=None,
            _job_epoch=1,
            _node=node,
            _nodes=range(1024),
            _recipe=recipe,
            _electorate=SimpleNamespace(poll=poll),
            _history=lambda: history,
            _reaches_slurm=lambda: True,
            _rescue=lambda: vars(history).update(job_epoch=None),
        )
        agent._find_controller(None)
        return now

    recipe = load_recipe(SMALL)
    monkeypatch.setattr(duty.rendezvous, "look_up", lambda *_: None)
    monkeypatch.setattr(duty.liveness, "silence", lambda *_: 1e9)
    first, *others = map(time_of_first_call, survivors)
    assert first < 70 + recipe.recovery.heartbeat_timeout
    assert min(others) > first + 5
    assert 2 * len(others) <= 30 + 2 * (max(others) - min(others))  # each makes two calls
