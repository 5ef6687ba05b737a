"""The senders' real processes, as a job and `sync` start them, against servers that misbehave."""

import fcntl
import os
import subprocess
import time

import psutil
import pytest

from monarch_slurm import cli
from monarch_slurm.launch.launcher import Agents, Launcher
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events
from monarch_slurm.slurm.srun import after_setup
from monarch_slurm.trackers import job
from monarch_slurm.trackers.job import JobTrackers
from tests.support.runs import wait_until
from tests.trackers.runs import FakeRun, curve

WANDB, MLFLOW = "logging.wandb=proj", "logging.mlflow=exp"
pytestmark = pytest.mark.slow


@pytest.fixture
def start():
    started = []

    def start(run):
        started.append(trackers := JobTrackers(run.rundir, run.recipe))
        trackers.start(os.environ)
        trackers.poll()
        return trackers

    yield start
    for trackers in started:
        trackers.close()


def notes(run):
    log = run.rundir.trackers_log
    return log.read_text().splitlines() if log.exists() else []


def senders():
    children = psutil.Process().children()
    living = [each for each in children if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in living if "monarch_slurm.trackers" in each.cmdline()]


def poll_until(trackers, condition):
    return wait_until(lambda: trackers.poll() or condition(), pause=0.02)


def test_sync_gathers_an_offline_runs_jobs_in_one_run(server, start, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_ENTITY", "our-team")
    run = FakeRun(WANDB, "env.WANDB_MODE=offline").train(2)
    with run.generation() as file:
        file.add(2, {"recovery/count": 1})
    run.train(7)
    start(run).end(60, bool)
    assert (server.requests, len(notes(run))) == ([], 1)
    run.journal.append(events.Requeued())
    assert cli.main(["sync", "run"]) == 0
    assert (server.run.curve(), server.run.state) == (curve(1, 6), "preempted")
    with run.generation(resumed=4) as file:
        file.add(4, {"recovery/count": 2})
    run.train(9).end("failed")
    assert cli.main(["sync", "run"]) == 0
    assert (server.run.curve(), server.run.state) == (curve(1, 9), "failed")
    assert server.run.curve("recovery/count") == [(2, 1), (7, 2)]
    assert (server.run.summary["state"], server.run.fields["entity"]) == ("failed", "our-team")
    assert f"Sending to W&B: {server.url}/our-team/proj/runs/" in capsys.readouterr().out


def test_a_killed_sender_is_replaced_and_leaves_nothing(server, start, monkeypatch):
    monkeypatch.setattr(job, "RETRY_SECONDS", 0)
    monkeypatch.setenv("WANDB__FILE_STREAM_TRANSMIT_INTERVAL", "1")
    trackers = start(run := FakeRun(WANDB).train(5))
    poll_until(trackers, lambda: notes(run) and server.run.lines)
    (sender,) = senders()
    services = sender.children(recursive=True)
    for service in services:
        service.suspend()  # so that it cannot notice its parent's death and exit by itself
    sender.kill()
    run.train(9, resumed=2)
    poll_until(trackers, lambda: len(notes(run)) == 2)
    run.end()
    trackers.end(240, bool)
    assert (server.run.curve(), server.run.state) == (curve(1, 9), "finished")
    assert "was killed by signal 9" in notes(run)[1]
    assert notes(run)[2:] == ["W&B has caught up."]
    assert services
    wait_until(lambda: not [s for s in services if s.is_running() and s.status() != "zombie"], 30)


def test_a_server_that_hangs_holds_the_job_only_until_the_limit(server, start):
    server.is_answering.clear()
    trackers = start(run := FakeRun(WANDB).train(5).end())
    poll_until(trackers, lambda: server.requests)
    began = time.monotonic()
    trackers.end(0.2, bool)
    assert time.monotonic() - began < 10  # the library alone would wait for 20 s or more
    (note,) = notes(run)
    assert "when the job ended" in note
    assert note.endswith(f"monarch-slurm sync {run.rundir}")
    assert senders() == []


def test_a_refusal_is_told_without_the_password(server, capsys, monkeypatch):
    server.refusal = "/api"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url.replace("//", "//me:hunter2@"))
    FakeRun(MLFLOW).train(2).end()
    assert cli.main(["sync", "run"]) == 1
    said = capsys.readouterr().err
    assert "Cannot send to MLflow" in said
    assert "permission denied" in said
    assert "hunter2" not in said


def test_data_that_wandb_refuses_is_not_reported_as_sent(server, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_SILENT", "true")
    server.refusal = "file_stream"
    FakeRun(WANDB).train(2).end()
    assert cli.main(["sync", "run"]) == 1
    assert "Cannot send to W&B" in capsys.readouterr().err


def test_a_package_that_fails_on_the_node_is_told_once(start, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "RETRY_SECONDS", 0)
    run, tries = FakeRun(WANDB).train(2), tmp_path / "tries"
    (tmp_path / "wandb.py").write_text(f"open('{tries}', 'a').write('x'); import not_here")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    trackers = start(run)
    poll_until(trackers, lambda: tries.exists() and len(tries.read_text()) > 1)
    trackers.end(240, bool)
    (note,) = notes(run)
    assert "No module named 'not_here'" in note


def test_two_processes_never_send_one_run_at_once(server, capsys):
    run = FakeRun(WANDB).train(2).end()
    with (run.rundir.trackers / "wandb.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert cli.main(["sync", "run"]) == 1
    assert "another process is sending" in capsys.readouterr().err
    assert server.requests == []


def test_a_mode_that_the_jobs_setup_exports_is_followed(server):
    run = FakeRun(WANDB, "slurm.setup=export WANDB_MODE=offline")
    command, variables = after_setup(run.recipe.slurm.setup, ["sh", "-c", "echo; read line"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    launcher = Launcher(run.rundir, run.recipe, None, 1, set_up=True)
    launcher._signals.restore()
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as srun:
        launcher._poll_trackers(Agents([srun]), RunState.read(run.rundir))
        srun.stdout.readline()
        run.journal.append(events.ControllerStarted(host="here", pid=1))
        launcher._poll_trackers(Agents([srun]), RunState.read(run.rundir))
    assert senders() == []
    assert "W&B is offline" in notes(run)[0]


def test_disabled_mode_sends_nothing_and_says_nothing(server, start):
    start(run := FakeRun(WANDB, "env.WANDB_MODE=disabled").train(2).end()).end(60, bool)
    assert cli.main(["sync", "run"]) == 0
    assert (server.requests, notes(run)) == ([], [])
