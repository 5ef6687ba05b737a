"""Random faults of every kind on the test cluster, and then the same steps undisturbed. Needs root.

The built-in trainer and a `Loop` script go through it side by side, each on a cluster of its own.

python -m tests.benchmarks.soak [--minutes N] [--seed N] [--only trainer|loop]
"""

import argparse
import collections
import contextlib
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from tests.e2e.slurm.conftest import Cluster, SlurmExperiment
from tests.support.runs import flip_a_byte, wait_until
from tests.support.script_faults import LOOP_SCRIPT, use_script

KINDS = ["trainer", "loop"]
SETTINGS = ["recovery.max_restarts=9", "recovery.max_requeues=9", "cluster.spare_nodes=1"]
SETTINGS += ["checkpoint.every_steps=100", "optimizer.schedule_steps=5000", "train.eval_every=500"]
FAULTS = ["kill"] * 5 + ["freeze", "kill twice", "controller", "controller", "freeze controller"]
FAULTS += ["freeze agent", "cut", "unplug", "corrupt", "signal"]


def inject(job, fault, chance):
    """Returns what mends the cluster afterwards, if anything is to be mended."""
    status, cluster = job.status(), job.cluster
    worker = chance.choice(status["workers"])
    host = worker["host"]
    if fault in ("cut", "unplug"):
        cluster("cut" if fault == "cut" else "kill", host)
        return ["heal" if fault == "cut" else "boot", host]
    if fault == "signal":
        cluster("run", "scancel", "--signal=USR2", status["job_id"])
        return None
    if fault == "freeze agent":
        agent = cluster.agent_of(worker)
        cluster("on", host, "kill", "-STOP", agent)
        return ["on", host, "kill", "-CONT", agent]
    if fault == "corrupt" and len(status["checkpoints"]) > 2:
        flip_a_byte(Path(status["checkpoints"][-1]["path"], "__0_0.distcp"))
    victim = status["controller"] if "controller" in fault else worker
    cluster("on", victim["host"], "kill", "-STOP" if "freeze" in fault else "-9", victim["pid"])
    if fault == "kill twice":
        with contextlib.suppress(subprocess.CalledProcessError):
            cluster.kill(chance.choice(status["workers"]))
    return None


def footprint(job):
    """MiB and descriptors of the processes that outlive generations."""
    totals = collections.defaultdict(lambda: [0, 0])
    for process in job.processes():
        with contextlib.suppress(psutil.Error, IndexError):
            if (role := process.cmdline()[3].rpartition(".")[2]) in ("agent", "controller"):
                now = [process.memory_info().rss >> 20, process.num_fds()]
                totals[role] = list(map(max, totals[role], now))
    return dict(totals)


def shared_memory_mib():
    return psutil.virtual_memory().shared >> 20


def make_job(kind, folder, cluster, steps, step_seconds=0):
    job = SlurmExperiment(folder, cluster)
    if kind == "loop":
        settings = job.overrides
        use_script(job, LOOP_SCRIPT, f"--step-seconds={step_seconds}", steps=steps)
        job.overrides = [setting for setting in settings if not setting.startswith("data.")]
    job.overrides += [*SETTINGS, f"train.steps={steps}"]
    return job


def soak(kind, job, minutes, chance):
    injected, deadline = collections.Counter(), time.monotonic() + 60 * minutes
    job.submit()
    job.wait_for("TrainingResumed")
    deck, unplugged = [], set()

    def boot_unplugged():
        """srun ends the whole step if a node reboots before Slurm has missed it."""
        assert not job.events("Finished"), job.events("Finished")
        for host in list(unplugged):
            if "State=DOWN" in job.cluster("run", "scontrol", "show", "node", host):
                job.cluster("boot", host)
                unplugged.remove(host)

    while time.monotonic() < deadline:
        time.sleep(chance.uniform(2, 8))
        deck = deck or chance.sample(FAULTS, len(FAULTS))
        fault, resumed = deck.pop(), len(job.events("TrainingResumed"))
        print(f"{kind}: step {job.status()['step']}, {footprint(job)}: {fault}", flush=True)
        mending = inject(job, fault, chance)
        injected[fault] += 1
        if fault == "unplug":
            unplugged.add(mending[1])
        wait_until(lambda n=resumed: boot_unplugged() or job.events("TrainingResumed")[n:], 600)
        if mending and fault != "unplug":
            with contextlib.suppress(subprocess.CalledProcessError):  # a requeue has ended it
                job.cluster(*mending)
    job.cli("stop", job.dir)
    return injected


def soak_on_a_cluster(kind, folder, minutes, seed):
    """Return the stopped job, and the step that it has reached."""
    folder.mkdir()
    # The script's steps are tiny, and are slowed so that it saves about as often as the trainer.
    job = make_job(kind, folder / "disturbed", Cluster(folder / "c"), 1_000_000, step_seconds=0.05)
    subprocess.run([*job.cluster.tool, "up", "6"], check=True)
    try:
        injected = soak(kind, job, minutes, random.Random(seed))
        status = job.finish()
        job.assert_nothing_left()
    finally:
        job.cluster("down")
    answers = collections.Counter(recovery["action"] for recovery in status["recoveries"])
    print(f"{kind}: {dict(injected)} {dict(answers)}", flush=True)
    return job, status["step"]


def compare_with_undisturbed(kind, job, steps):
    calm = make_job(kind, job.folder.parent / "undisturbed", job.cluster, steps)
    job.host = calm.host = []
    assert calm.start("cluster.spare_nodes=0").wait() == 0
    ours, theirs = job.saved_state(), calm.saved_state()
    if kind == "loop":  # these pickles hold the generators that the script never seeds
        del ours["per_rank"], theirs["per_rank"]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert job.curve() == calm.curve()
    print(f"{kind}: the state and all {steps} losses are bit-identical.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=KINDS)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"In {folder}; {shared_memory_mib()} MiB of shared memory", flush=True)
    with ThreadPoolExecutor() as threads:
        soaks = {
            kind: threads.submit(
                soak_on_a_cluster, kind, folder / kind, arguments.minutes, arguments.seed
            )
            for kind in KINDS
            if arguments.only in (None, kind)
        }
    stopped = {kind: future.result() for kind, future in soaks.items()}
    print(f"Nothing is left running; {shared_memory_mib()} MiB of shared memory")
    for kind, (job, steps) in stopped.items():
        compare_with_undisturbed(kind, job, steps)


if __name__ == "__main__":
    main()
