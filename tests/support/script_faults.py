"""Takes a script that uses `Loop` or `RecoveryCallback` through faults, and checks its result.

The script takes `--steps N --output FILE`, and its rank 0 writes the final state dict to that file.
"""

import shlex

import torch

from tests.support.runs import REPOSITORY, Experiment, wait_until

LOOP_SCRIPT = REPOSITORY / "tests/support/loop_script.py"
TRAINER_SCRIPT = REPOSITORY / "tests/support/trainer_script.py"
LIGHTNING_SCRIPT = REPOSITORY / "tests/support/lightning_script.py"
STEPS = 60


def use_script(experiment, script, *args, steps=STEPS):
    """Make the experiment run the script on two nodes, with one worker on each."""
    words = [f"--steps={steps}", "--output=${run.dir}/weights.pt", *args]
    experiment.recipe = experiment.folder / "script.yaml"
    experiment.recipe.write_text(
        f"run: {{script: '{script}', args: \"{shlex.join(words)}\", freeze: false}}\n"
        "cluster: {nodes: 2, procs_per_node: 1, device: cpu, threads_per_proc: 1}\n"
        "recovery: {max_restarts: 5, max_requeues: 0, heartbeat_timeout: 8}\n"
        "checkpoint: {every_steps: null}\n"
    )
    experiment.overrides = [f"run.dir={experiment.dir}"]
    return experiment


def weights_of(experiment):
    return torch.load(experiment.dir / "weights.pt")


def run_undisturbed(folder, script, *args, steps=STEPS):
    calm = use_script(Experiment(folder), script, *args, steps=steps)
    result = calm.run("recovery.snapshots=false")
    assert result.returncode == 0, result.stdout + result.stderr
    return calm


def survive_faults(job, script, *args):
    """On the test cluster: a killed worker, a lost node with a spare, and then a preemption."""
    cluster, calm = job.cluster, run_undisturbed(job.folder / "undisturbed", script, *args)
    use_script(job, script, *args).plant(pause_loop_at=[15, 30, 40], step_seconds=0.1)
    job.submit("cluster.spare_nodes=1")

    cluster.kill(job.paused_at(15)["workers"][1])
    job.wait_for("Restarted")
    job.go_on(15)

    lost = job.paused_at(30)["workers"][1]["host"]
    cluster("kill", lost)
    job.wait_for("Restarted", rung="spare")
    job.go_on(30)

    hosts = [worker["host"] for worker in job.paused_at(40)["workers"]]
    assert lost not in hosts
    wait_until(lambda: "State=DOWN" in cluster("run", "scontrol", "show", "node", lost), pause=1)
    urgent = ["-p", "urgent", "-w", ",".join(hosts), "--exclusive", "-o", "/dev/null"]
    cluster("run", "sbatch", *urgent, "--wrap", "true")
    job.wait_for("Interrupted")
    job.go_on(40)

    status = job.finish()
    assert status["state"] == "completed", status
    assert [(item["cause"], item["action"]) for item in status["recoveries"]] == [
        ("worker_died", "restart"),
        ("node_lost", "spare"),
        ("preemption", "requeue"),
    ]
    starts = job.events("LoopStarted")
    assert [start["source"] for start in starts] == ["disk", "memory", "memory", "disk"]
    assert starts[-1]["step"] >= 40
    assert status["recoveries"][-1]["steps_lost"] == 0
    torch.testing.assert_close(weights_of(job), weights_of(calm), rtol=0, atol=0)
    assert job.curve() == calm.curve()
    job.assert_nothing_left()


def rehearse_script(experiment, script, *args):
    """On this machine: `rehearse` passes, and stays out of the real run's directory."""
    use_script(experiment, script, *args)
    overrides = [*experiment.overrides, "cluster.spare_nodes=1"]
    result = experiment.cli("rehearse", experiment.recipe, *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    table = result.stdout.partition("steps lost\n")[2].splitlines()[:5]
    answers = [line.split()[-3] for line in table]
    assert answers == ["restart", "restart", "spare", "takeover", "restart"]
    assert "ok      the final weights are equal" in result.stdout
    assert not experiment.dir.exists()
    assert not [*experiment.folder.rglob("weights.pt")]
    experiment.assert_nothing_left()
