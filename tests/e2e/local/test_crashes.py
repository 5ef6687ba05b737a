"""Exceptions are planted in real agents, controllers and templates."""

import os
import signal

import psutil
import pytest

from monarch_slurm.actor.host import Relay
from monarch_slurm.actor.host.process import Child
from monarch_slurm.actor.network import Hub
from monarch_slurm.actor.transport.store import StoreLink
from monarch_slurm.agent.worker_env import cache_variables
from monarch_slurm.controller.controller import Controller
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.startup import control
from monarch_slurm.rundir.crashes import CrashReporter
from monarch_slurm.worker.warm_start import warm_up
from tests.support.crashes import plant_crash
from tests.support.runs import REPOSITORY, Experiment, wait_until

pytestmark = pytest.mark.slow

ONE_WORKER = "cluster.procs_per_node=1"
TWO_NODES = [ONE_WORKER, "cluster.nodes=2", "recovery.heartbeat_timeout=5"]
AT_IMPORT = {"at_import": True}
PLANTED = "ZeroDivisionError: planted in process"


def assert_explained(experiment, output, process):
    """The terminal, `status` and `logs --error` all show the host and the traceback."""
    host = experiment.events("JobStarted")[0]["host"]
    crash = experiment.status()["crashes"][0]
    assert (crash["process"], crash["hosts"]) == (process, [host])
    status = experiment.cli("status", experiment.dir).stdout
    error = experiment.cli("logs", experiment.dir, "--error").stdout
    for shown in (output, status, error, crash["traceback"]):
        assert "Traceback (most recent call last)" in shown and PLANTED in shown, shown
    for shown in (output, status, error):
        assert f"{process} on {host}" in shown, shown


@pytest.mark.parametrize(
    ("process", "target", "plan"),
    [
        pytest.param("agent", cache_variables, AT_IMPORT, id="agents at import"),
        pytest.param("controller", Controller._check, {}, id="controller and its successor"),
        pytest.param("template", warm_up, AT_IMPORT, id="template"),
        *[
            pytest.param(*case, id=name, marks=pytest.mark.long)
            for name, *case in [
                ("agents before they can report", "agent", CrashReporter, AT_IMPORT),
                ("head agent alone", "agent", cache_variables, AT_IMPORT | {"node": 0}),
                ("agents at start-up", "agent", Child.__init__, {}),
                ("agent's thread", "agent", Relay._start_procs, {}),
                ("controller at import", "controller", control, AT_IMPORT),
                ("controller's thread", "controller", Hub._admit, {}),
                ("generation's thread", "controller", Generation._choose_device, {}),
            ]
        ],
    ],
)
def test_the_same_crash_twice_ends_the_run_without_a_requeue(experiment, process, target, plan):
    plant_crash(experiment, process, target, **plan)
    result = experiment.run(*(TWO_NODES if process == "agent" else [ONE_WORKER]))
    assert result.returncode == 1, result.stdout + result.stderr
    status = experiment.status()
    assert (status["state"], status["requeues"], len(status["crashes"])) == ("failed", 0, 2)
    assert "same exception came twice" in status["error"] and PLANTED in status["error"]
    assert "was lost" not in result.stdout
    assert_explained(experiment, result.stdout, process)
    experiment.assert_nothing_left()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    made = Experiment(tmp_path_factory.mktemp("undisturbed"), *TWO_NODES)
    assert made.run().returncode == 0
    return made


@pytest.mark.parametrize(
    ("process", "target", "plan", "answer"),
    [
        ("controller", Controller._check, {}, "takeover"),
        pytest.param("agent", StoreLink._unwrap, {"node": 1}, "spare", marks=pytest.mark.long),
    ],
    ids=["controller", "agent's thread"],
)
def test_one_crash_in_training_is_shown_and_changes_nothing(
    experiment, undisturbed, process, target, plan, answer
):
    experiment.plant(hold_at=25)
    plant_crash(experiment, process, target, when="now", once=True, **plan)
    run = experiment.start(*TWO_NODES, f"cluster.spare_nodes={int(answer == 'spare')}")
    experiment.wait_until_held(20)
    (experiment.folder / "now").touch()
    experiment.wait_for("Restarted")
    assert experiment.status()["state"] in ("recovering", "running")
    wait_until(lambda: PLANTED in experiment.output.read_text())
    assert_explained(experiment, experiment.output.read_text(), process)
    experiment.release()
    assert run.wait(200) == 0, experiment.output.read_text()
    assert [recovery["action"] for recovery in experiment.status()["recoveries"]] == [answer]
    experiment.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_a_template_that_crashes_in_training_is_named_before_its_workers(experiment, undisturbed):
    experiment.plant(hold_at=25)
    plant_crash(experiment, "template", on_signal=True)
    support = REPOSITORY / "tests/support"
    run = experiment.start(*TWO_NODES, f"env.PYTHONPATH={support}/crashing:{support}/faults")
    worker = experiment.wait_until_held(20)["workers"][1]
    os.kill(psutil.Process(worker["pid"]).ppid(), signal.SIGPWR)
    experiment.wait_for("Restarted")
    experiment.release()
    assert run.wait(200) == 0, experiment.output.read_text()
    error = experiment.cli("logs", experiment.dir, "--error").stdout
    assert error.splitlines()[1].startswith("The template on") and PLANTED in error
    experiment.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_a_node_whose_agent_crashes_at_import_is_not_waited_for(experiment):
    """The first time, the node may be at fault, so the run asks for others as after any loss."""
    plant_crash(experiment, "agent", cache_variables, at_import=True, node=1)
    result = experiment.run(*TWO_NODES)
    status = experiment.status()
    assert (result.returncode, status["state"]) == (1, "failed")
    assert [(r["cause"], r["action"]) for r in status["recoveries"]] == [("node_lost", "requeue")]
    assert "its agent died of ZeroDivisionError" in result.stdout
    assert "same exception came twice" in status["error"]
    assert_explained(experiment, result.stdout, "agent")


def test_an_agent_that_a_signal_kills_at_import_is_explained_too(experiment, tmp_path):
    """A torch that was built for another CPU dies like this."""
    (package := tmp_path / "site/torch").mkdir(parents=True)
    (package / "__init__.py").write_text("import os, signal\nos.kill(os.getpid(), signal.SIGILL)\n")
    experiment.env["PYTHONPATH"] = str(package.parent)
    result = experiment.run(ONE_WORKER)
    status = experiment.status()
    assert (status["state"], status["requeues"], len(status["crashes"])) == ("failed", 0, 2)
    error = experiment.cli("logs", experiment.dir, "--error").stdout
    for shown in (result.stdout, status["error"], error):
        assert f"agent on {status['crashes'][0]['hosts'][0]}" in shown, shown
        assert "Illegal instruction" in shown and str(package / "__init__.py") in shown, shown


def test_a_command_that_needs_torch_says_so_where_there_is_none(undisturbed, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    monkeypatch.setitem(undisturbed.env, "PYTHONPATH", str(tmp_path))
    result = undisturbed.cli("checkpoint", "export", undisturbed.dir, tmp_path / "model")
    assert result.returncode == 2 and "This command needs torch" in result.stderr, result.stderr
