"""`profile`, from its arguments to the inside of a trace."""

import json
import signal

import pytest
import torch

from monarch_slurm.errors import InputError
from monarch_slurm.launch.profile import parse_ranks, take_profile
from monarch_slurm.run.liveness import this_process
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.journal import Journal, read
from monarch_slurm.rundir.profiles import NO_TRACE, ProfileRequest
from monarch_slurm.worker.profiling import Tracer
from tests.support.runs import Experiment, wait_until

REQUEST = ProfileRequest("now", 2, [0])
SCRIPT = """
import os, time, torch
from monarch_slurm import Loop
model = torch.nn.Linear(4, 4)
for step in Loop(model=model).steps(10**6):
    model(torch.ones(4)).sum().backward()
    time.sleep(0.05)
"""
# Until its loop begins, only output shows that a script lives, and its imports may outlast 5 s.
TICKING = """
import threading, time
def tick():
    while "step" not in globals():
        print("starting", flush=True)
        time.sleep(0.5)
threading.Thread(target=tick, daemon=True).start()
"""
SLOW_EXPORT = """
export = torch.profiler.profile.export_chrome_trace
torch.profiler.profile.export_chrome_trace = lambda *args: (time.sleep(9), export(*args))
"""


@pytest.fixture
def rundir(tmp_path):
    (made := RunDir(tmp_path / "run")).create()
    return made


def looked_into(trace):
    """The numbers of its steps, and the names of all its events."""
    with open(trace) as file:
        names = [event.get("name", "") for event in json.load(file)["traceEvents"]]
    return sorted(int(name[13:]) for name in names if name.startswith("ProfilerStep#")), names


def test_ranks_are_given_as_people_write_them():
    assert parse_ranks(["3,", "0-1", "1"], 4) == [0, 1, 3]
    assert parse_ranks(["ALL"], 3) == [0, 1, 2]
    for bad in ("", "-1", "2-1", "one", "²", "9" * 5000, "100", "all"):
        with pytest.raises(InputError, match="--ranks"):
            parse_ranks([bad], 100)


@pytest.mark.parametrize(
    ("guest", "ending", "steps", "message"),
    [
        (None, [], 101, "from 1 to 100"),
        (None, [events.Finished(state="stopped")], 1, "not training now: it is stopped"),
        ("program", [], 1, "no steps to profile"),
        ("script", [], 1, "not in a `Loop`"),
    ],
)
def test_what_cannot_be_profiled_is_refused(rundir, guest, ending, steps, message):
    journal = Journal.claim(
        rundir, read(rundir), events.Launched(name="x", steps=0, **this_process())
    )
    layout = {"device": "cpu", "replicate": 1, "shard": 1, "hosts": ["a"], "pids": [[1]]}
    started = events.GenerationStarted(generation=1, step=0, checkpoint=None, guest=guest, **layout)
    for event in (started, *ending):
        journal.append(event)
    with pytest.raises(InputError, match=message):
        take_profile(rundir, steps, ["0"])
    assert not rundir.profiles.exists()


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["No such file", "own profiler", "not finished"])
def test_a_trace_that_fails_leaves_the_steps_alone(rundir, capsys, trouble):
    tracer, answers, done = Tracer(0), [], []
    tracer.order(rundir, REQUEST, answers.append)
    own = torch.profiler.profile()
    if trouble == "own profiler":
        own.start()
    if trouble == "not finished":
        with pytest.raises(KeyError), tracer.step(0):
            raise KeyError
    for step in (1, 2, 3):
        with tracer.step(step):
            done.append(step)
    if trouble == "own profiler":
        own.stop()
    assert (done, answers) == ([1, 2, 3], [None])
    assert trouble in capsys.readouterr().err.partition(NO_TRACE)[2]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.slow
def test_a_script_is_traced_and_a_slow_export_is_no_hang(experiment):
    (script := experiment.folder / "script.py").write_text(
        TICKING + SCRIPT.replace("model = ", f"{SLOW_EXPORT}model = ")
    )
    experiment.recipe = experiment.folder / "script.yaml"
    experiment.recipe.write_text(f"run: {{script: '{script}'}}\ncluster: {{device: cpu}}")
    run = experiment.start("recovery.hang_timeout=5")
    experiment.wait_for("LoopStarted")
    result = experiment.cli("profile", experiment.dir, "--steps", 4)
    assert result.returncode == 0 and "perfetto" in result.stderr, result.stderr
    [trace] = result.stdout.splitlines()
    steps, names = looked_into(trace)
    assert steps == [*range(steps[0], steps[0] + 4)] and names.count("aten::linear") == 4
    wait_until(lambda: RunDir(experiment.dir).read_progress().step > steps[-1] + 20)
    run.send_signal(signal.SIGINT)
    run.wait(120)
    assert experiment.status()["state"] == "stopped"
    assert not experiment.events("Failed"), experiment.output.read_text()


@pytest.mark.slow
@pytest.mark.long
def test_a_traced_run_ends_with_the_same_weights(experiment):
    experiment.overrides += (settings := ["train.steps=150", "checkpoint.every_steps=50"])
    run = experiment.start()
    experiment.wait_for("GenerationStarted")
    result = experiment.cli("profile", experiment.dir, "--steps", 5, "--ranks", "all")
    assert result.returncode == 0, result.stderr
    traces = [looked_into(trace) for trace in result.stdout.splitlines()]
    assert len(traces) == sum(map(len, experiment.events("GenerationStarted")[0]["pids"])) > 1
    for steps, names in traces:
        assert steps == [*range(traces[0][0][0], traces[0][0][0] + 5)]
        assert "aten::mm" in names and any(name.startswith("c10d::") for name in names)
    assert run.wait(300) == 0 and not experiment.events("Failed")
    undisturbed = Experiment(experiment.folder / "undisturbed", *settings)
    assert undisturbed.run().returncode == 0
    experiment.assert_same_result_as(undisturbed)
