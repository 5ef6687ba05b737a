"""Random faults of every kind on the test cluster, and then the same steps undisturbed. Needs root.

python -m tests.benchmarks.soak [--minutes N] [--seed N]
"""

import argparse
import collections
import contextlib
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch

from tests.e2e.slurm.conftest import Cluster, SlurmExperiment
from tests.support.runs import flip_a_byte, wait_until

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


def soak(job, minutes, chance):
    injected, deadline = collections.Counter(), time.monotonic() + 60 * minutes
    job.submit(*SETTINGS, "train.steps=1000000")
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
        print(f"step {job.status()['step']}, {footprint(job)}: {fault}", flush=True)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"In {folder}; {shared_memory_mib()} MiB of shared memory", flush=True)
    job = SlurmExperiment(folder / "disturbed", Cluster(folder / "cluster"))
    subprocess.run([*job.cluster.tool, "up", "6"], check=True)
    try:
        injected = soak(job, arguments.minutes, random.Random(arguments.seed))
        status = job.finish()
        job.assert_nothing_left()
        print(f"Nothing is left running; {shared_memory_mib()} MiB of shared memory")
    finally:
        job.cluster("down")
    print(dict(injected), dict(collections.Counter(r["action"] for r in status["recoveries"])))
    calm = SlurmExperiment(folder / "undisturbed", job.cluster)
    job.host = calm.host = []
    steps = f"train.steps={status['step']}"
    assert calm.start(*SETTINGS, "cluster.spare_nodes=0", steps).wait() == 0
    torch.testing.assert_close(job.saved_state(), calm.saved_state(), rtol=0, atol=0)
    assert job.curve() == calm.curve()
    print(f"The state and all {status['step']} losses are bit-identical.")


if __name__ == "__main__":
    main()
