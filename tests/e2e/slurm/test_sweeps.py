"""Sweeps, `list`, `run.after` and `run.hook` on the cluster."""

import json
import shutil

import pytest

from tests.launch.test_sweep import hyperparameter_view
from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

PROGRAM = """
import os, pathlib, sys, time

role = sys.argv[1]
if role == "crash":
    raise RuntimeError("planted")
pathlib.Path(f"{role}.node").write_text(os.environ["SLURMD_NODENAME"])
while not os.path.exists("go"):
    time.sleep(0.1)
"""
ONE_NODE = ["cluster.nodes=1", "cluster.procs_per_node=1"]
TRIVIAL = [*ONE_NODE, "run.program=program.py", "recovery.max_requeues=1"]
NOT_YET = "slurm.extra.begin=now+1hour"
HOOK = 'echo "${MONARCH_SLURM_RUN_DIR##*/} $MONARCH_SLURM_EVENT" >> heard'


@pytest.fixture
def job(job):
    (job.folder / "program.py").write_text(PROGRAM)
    return job


def start(job, command, *words):
    result = job.cli(command, job.recipe, *job.overrides, *words)
    assert result.returncode == 0, result.stderr
    return result.stdout


def listed(job):
    result = job.cli("list", job.folder, "--json")
    assert result.returncode == 0, result.stderr
    return {run["dir"].rpartition("/")[2]: run for run in json.loads(result.stdout)["runs"]}


def states(job):
    return {name: run["state"] for name, run in listed(job).items()}


def heard(job):
    path = job.folder / "heard"
    return sorted(path.read_text().splitlines()) if path.exists() else []


def reasons(job):
    lines = job.cluster("run", "squeue", "-h", "-r", "-o", "%i %r").splitlines()
    return dict(line.split(maxsplit=1) for line in lines)


def preempt_on(job, role):
    node = (job.folder / f"{role}.node").read_text()
    urgent = ["sbatch", "-p", "urgent", "-w", node, "--exclusive", "-o", "/dev/null"]
    job.cluster("run", *urgent, "--wrap", "true")


def test_a_sweep_of_four_with_a_crash_and_a_preemption(job):
    # The last member has the array's own job id, so whatever it does to "its" job could hit all.
    roles = "run.args=first,crash,second,evicted"
    start(job, "sweep", *TRIVIAL, roles, "slurm.extra.exclusive=true", f"run.hook=sleep 1; {HOOK}")
    both = f"run.after=[{job.dir}/args-first,{job.dir}/args-evicted]"
    start(job, "submit", *TRIVIAL, f"run.dir={job.folder}/next", both, NOT_YET)
    wait_until(lambda: len(list(job.folder.glob("*.node"))) == 3)
    preempt_on(job, "evicted")
    wait_until(lambda: any("evicted" in line for line in heard(job)))
    waiter = listed(job)["next"]
    assert waiter["waiting_for"][0]["state"] == "running"
    assert reasons(job)[waiter["job_id"]] == "JobHeldUser"

    (job.folder / "go").touch()
    wait_until(lambda: reasons(job) == {waiter["job_id"]: "BeginTime"})  # with nobody looking
    runs = listed(job)
    array = runs["args-first"]["job_id"].partition("_")[0]
    assert {name: (run["state"], run["requeues"], run["job_id"]) for name, run in runs.items()} == {
        "args-first": ("completed", 0, f"{array}_0"),
        "args-crash": ("failed", 1, f"{array}_1"),
        "args-second": ("completed", 0, f"{array}_2"),
        "args-evicted": ("completed", 1, f"{array}_3"),
        "next": ("pending", 0, waiter["job_id"]),
    }
    assert "planted" in runs["args-crash"]["error"]
    assert heard(job) == sorted(
        [f"{name} {run['state']}" for name, run in runs.items() if name != "next"]
        + ["args-crash requeued", "args-evicted requeued"]
    )
    assert "Requeued." in (job.dir / f"args-evicted/logs/job-{array}_3.log").read_text()
    again = start(job, "sweep", *TRIVIAL, roles, NOT_YET)
    assert [line[-10:] for line in again.splitlines() if "Submitted" in line] == ["args-crash"]


@pytest.mark.long
def test_queued_members_end_alone_and_take_down_what_waits_for_them(job):
    words = [*TRIVIAL, "run.args=a,b,c,d", NOT_YET, f"run.hook={HOOK}"]
    assert "--array=0-3%2" in start(job, "sweep", *words, "--max-running=2", "--dry-run")
    assert not job.dir.exists()
    start(job, "sweep", *words, "--max-running=2")
    chain = {"next": job.dir / "args-d", "last": job.folder / "next", "patient": job.dir / "args-b"}
    for name, other in chain.items():
        own = [f"run.dir={job.folder / name}", f"run.after={other}", f"run.hook={HOOK}"]
        assert f"It waits for {other}" in start(job, "submit", *TRIVIAL, *own)

    assert job.cli("stop", job.dir / "args-b").returncode == 0
    circle = [f"run.dir={job.dir}/args-b", f"run.after={job.folder}/patient"]
    assert "none could ever start" in job.cli("submit", job.recipe, *TRIVIAL, *circle).stderr
    assert job.cli("cancel", job.dir / "args-d").returncode == 0
    assert len(reasons(job)) == 3
    wait_until(lambda: len(heard(job)) == 4)
    assert heard(job) == ["args-b stopped", "args-d cancelled", "last failed", "next failed"]

    (spies := job.folder / ".spies").mkdir()
    for name in ("squeue", "scontrol"):  # each takes a note, and then is the real one
        script = f'#!/bin/sh\necho {name} >> "$EXPERIMENT/asked"\nexec {shutil.which(name)} "$@"\n'
        (spies / name).write_text(script)
        (spies / name).chmod(0o755)
    job.env["PATH"] = f"{spies}:{job.env['PATH']}"
    table = job.cli("list", job.folder).stdout
    assert (job.folder / "asked").read_text() == "squeue\n"
    assert "waits for run/args-b (stopped)" in table
    assert states(job) == {
        "args-a": "pending",
        "args-b": "stopped",
        "args-c": "pending",
        "args-d": "cancelled",
        "next": "failed",
        "last": "failed",
        "patient": "pending",
    }

    assert start(job, "sweep", *words).count("Submitted") == 2
    job.cluster("run", "scancel", listed(job)["args-b"]["job_id"].partition("_")[0])
    assert "args-b, which was cancelled" in listed(job)["patient"]["error"]
    assert len(reasons(job)) == 2


@pytest.mark.long
def test_a_member_goes_on_in_a_successor_of_its_own(job):
    job.dir = job.folder / "a b'é"
    words = [*TRIVIAL, f"run.dir={job.dir}", "run.args=first,last", f"run.hook={HOOK}"]
    start(job, "sweep", *words, "slurm.extra.no-requeue=true", "slurm.extra.exclusive=true")
    wait_until(lambda: len(list(job.folder.glob("*.node"))) == 2)
    preempt_on(job, "last")
    wait_until(lambda: heard(job))
    (job.folder / "go").touch()
    wait_until(lambda: not job.cluster.queue())
    runs = listed(job)
    assert heard(job) == ["args-first completed", "args-last completed", "args-last requeued"]
    assert runs["args-last"]["job_id"].isdecimal()
    assert runs["args-first"]["requeues"] == 0


@pytest.mark.long
def test_a_run_starts_from_the_last_checkpoint_of_one_that_it_waited_for(job):
    first = job.submit(
        *ONE_NODE, "train.steps=10", "slurm.extra.hold=true", f"run.hook=sleep 8; {HOOK}"
    )
    chained = [*ONE_NODE, f"run.after={job.dir}", f"run.start_from={job.dir}"]
    start(job, "submit", *chained, f"run.dir={job.folder}/misfit", "model.dim=64")
    job.dir = job.folder / "sequel"
    job.submit(*chained, f"run.dir={job.dir}", "train.steps=15")
    job.cluster("run", "scontrol", "release", first)
    wait_until(lambda: not job.cluster.queue())
    assert states(job) == {"run": "completed", "sequel": "completed", "misfit": "failed"}
    assert [event["step"] for event in job.events("GenerationStarted")] == [10]
    assert "model.dim is 32 there" in listed(job)["misfit"]["error"]
    assert heard(job) == ["run completed"]  # the job has outstayed its usual end for the hook


@pytest.mark.long
def test_a_member_that_lost_its_first_node_completes_whatever_slurm_says(job):
    job.plant(hold_at=15)
    words = ["cluster.procs_per_node=1", "cluster.min_nodes=1", "recovery.max_restarts=3"]
    start(
        job,
        "sweep",
        *words,
        "train.steps=20",
        "run.seed=1,2",
        "slurm.extra.hold=true",
        f"run.hook={HOOK}",
    )
    array = listed(job)["seed-2"]["job_id"].partition("_")[0]
    job.dir = job.dir / "seed-2"
    start(job, "submit", *TRIVIAL, f"run.dir={job.folder}/next", f"run.after={job.dir}", NOT_YET)
    # This splits the first member off, and leaves the array's own id to the second.
    job.cluster("run", "scontrol", "update", f"JobId={array}_0", "StartTime=now+1hour")
    job.cluster("run", "scontrol", "release", array)
    job.cluster("kill", job.wait_until_held(10)["controller"]["host"])
    job.release()
    wait_until(lambda: f"{array}_1" not in reasons(job))
    assert job.cluster.job_state(f"{array}_1") == "CANCELLED"
    assert list(reasons(job).values()) == ["BeginTime", "BeginTime"]
    assert states(job) == {"seed-1": "pending", "seed-2": "completed", "next": "pending"}
    assert heard(job) == ["seed-2 completed"]


@pytest.mark.long
def test_members_train_side_by_side(job):
    start(job, "sweep", *ONE_NODE, "train.steps=10", "optimizer.lr=1e-3,3e-3")
    wait_until(lambda: not job.cluster.queue())
    view = hyperparameter_view(job.dir)
    assert [(values, metrics["train/loss"]) for values, metrics in view] == [
        ({"optimizer.lr": rate}, pytest.approx(listed(job)[f"lr-{rate}"]["loss"]))
        for rate in (0.001, 0.003)
    ]


def test_a_sweep_is_queued_although_a_members_tensorboard_folder_cannot_be_written(job):
    (job.dir / "seed-1").mkdir(parents=True)
    (job.dir / "seed-1/tensorboard").symlink_to(job.folder / "unmounted")
    words = ["run.seed=1,2", "slurm.extra.begin=now+1hour"]
    queued = job.cli("sweep", job.recipe, *job.overrides, *words)
    assert queued.returncode == 0, queued.stderr
    assert "TensorBoard will not show the values of" in queued.stderr
    runs = json.loads(job.cli("list", job.dir, "--json").stdout)["runs"]
    assert [run["state"] for run in runs] == ["pending", "pending"]
