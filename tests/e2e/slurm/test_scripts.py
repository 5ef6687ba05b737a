"""The user's own scripts and programs, across the nodes of the cluster."""

import sys

import pytest

from tests.support.examples import check_example, example
from tests.support.runs import wait_until
from tests.support.script_state import import_stateful_dataloader

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


@pytest.mark.long
@pytest.mark.parametrize("name", ["hello", "rl"])
def test_the_example_programs(job, name):
    example(job, name).submit()
    assert job.finish()["state"] == "completed"
    check_example(job, name)


@pytest.mark.long
def test_a_script_is_requeued_after_its_node_is_lost(job):
    example(job, "ddp").plant(hold_optimizer_at=120)
    job.sbatch("--nodes=2")
    workers = job.wait_until_held()["workers"]
    stacks = job.cli("stacks", job.dir).stdout
    assert "ddp.py" in stacks
    assert all(worker["host"] in stacks for worker in workers)
    job.cluster("kill", workers[-1]["host"])
    job.release()
    assert job.finish()["requeues"] == 1
    assert "starting at step 100" in (job.dir / "logs/rank-3.log").read_text()
    check_example(job, "ddp")


@pytest.mark.long
def test_a_loop_saves_when_it_is_signalled_and_loses_no_step(job):
    example(job, "ddp_loop").plant(hold_optimizer_at=3)
    job_id = job.submit()
    job.wait_until_held()
    job.cluster("run", "scancel", "--signal=USR2", job_id)
    job.wait_for("Interrupted")
    job.release()
    [recovery] = job.finish()["recoveries"]
    assert (recovery["action"], recovery["steps_lost"]) == ("requeue", 0)
    assert job.events("LoopStarted")[1]["step"] >= 3
    check_example(job, "ddp_loop")


def test_a_program_is_requeued_and_debugged_from_the_login_node(job):
    (job.folder / "program.py").write_text(
        """
import os, time
from monarch_slurm.actor import Actor, all_hosts, endpoint

class Echo(Actor):
    @endpoint
    def echo(self, value):
        breakpoint()
        return value

far = all_hosts().slice(hosts=1).spawn_procs().spawn("echo", Echo)
if "SLURM_RESTART_COUNT" not in os.environ:
    far.initialized.get()
    print("waiting")
    time.sleep(300)
print("length", len(far.echo.call_one(bytes(9_000_000)).get()))
"""
    )
    output = job.dir / "logs/output.log"
    job_id = job.submit("run.program=program.py")
    wait_until(lambda: output.exists() and "waiting" in output.read_text())
    job.cluster("run", "scancel", "--signal=USR2", job_id)
    wait_until(lambda: "is paused" in output.read_text())
    typing = f"printf 'value += bytes(1)\\nc\\n' | {sys.executable} -m monarch_slurm debug run"
    assert job.call("sh", "-c", typing).returncode == 0
    assert job.finish()["requeues"] == 1
    assert "length 9000001" in output.read_text()


@pytest.mark.long
def test_a_loop_is_saved_before_its_own_handler_gets_slurms_sigterm(job):
    import_stateful_dataloader()
    (job.folder / "script.py").write_text(
        """
import os, pathlib, signal, sys, time
from torchdata.stateful_dataloader import StatefulDataLoader
from monarch_slurm import Loop

def leave(*_):
    pathlib.Path("handled").touch()
    sys.exit(1)

signal.signal(signal.SIGTERM, leave)
loader = StatefulDataLoader(range(5000), batch_size=None, num_workers=1)
for step, sample in zip(Loop(loader=loader).steps(5000), loader):
    print(sample, file=open("seen", "a"), flush=True)
    time.sleep(0 if "SLURM_RESTART_COUNT" in os.environ else 0.2)
"""
    )
    job_id = job.submit("run.script=script.py", "cluster.nodes=1", "cluster.procs_per_node=1")
    job.wait_for("TrainingResumed")
    job.cluster("run", "scancel", "--signal=TERM", job_id)
    status = job.finish()
    assert (status["state"], status["requeues"], job.events("Failed")) == ("completed", 1, [])
    assert (job.folder / "handled").exists()
    assert (job.folder / "seen").read_text().split() == [*map(str, range(5000))]
