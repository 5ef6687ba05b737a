"""What a restore of 4 replicas reads, fetches and takes, in real runs on 4 local nodes.

python -m tests.benchmarks.restoring [--gigabytes 1.05] [--rounds 3] [--only trainer|loop]

The full size needs about 16 GB of memory. The workers measure themselves, with the hooks of
tests/support/faults/restore_faults.py.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import tempfile
from pathlib import Path

from tests.support.runs import REPOSITORY, Experiment, wait_until

REPLICAS = 4
BASELINES = {
    "plain": "into new memory, as in a restarted process (target: at most 2)",
    "reused": "into one buffer whose pages are in place",
}
SCRIPT = REPOSITORY / "tests/support/replicated_script.py"
CLUSTER = [f"cluster.nodes={REPLICAS}", "cluster.procs_per_node=1", "checkpoint.every_steps=2"]


def settings(kind, state_bytes, steps):
    """A model of 8 layers, with about 12 bytes of state for each parameter."""
    if kind == "loop":
        width = int((state_bytes / 12 / 8) ** 0.5) + 1
        return [f"run.script={SCRIPT}", f"run.args=['--steps={steps}', '--width={width}']"]
    dim = 32 * (int((state_bytes / 12 / 8 / 12) ** 0.5 / 32) + 1)
    model = [f"model.dim={dim}", "model.layers=8", "model.kv_heads=4", "parallel.strategy=ddp"]
    return [*model, f"train.steps={steps}", "train.global_batch=4", "train.eval_samples=4"]


def new_experiment(folder, kind):
    if kind == "trainer":
        return Experiment(folder, *CLUSTER)
    (recipe := folder / "recipe.yaml").write_text("cluster: {device: cpu, threads_per_proc: 1}")
    return Experiment(folder, *CLUSTER, recipe=recipe)


def measure(folder, kind, state_bytes, rounds):
    """Resume from disk, and then kill a worker `rounds` times. Returns the figures by name."""
    with contextlib.closing(new_experiment(folder, kind)) as experiment:
        first = experiment.run(*settings(kind, state_bytes, 2))
        assert first.returncode == 0, first.stdout + first.stderr
        sizes = {path.name: path.stat().st_size for path in experiment.checkpoint().iterdir()}
        size = sum(sizes.values())
        pause = {"pause_loop_at" if kind == "loop" else "pause_at": [5]}
        experiment.plant(note_restores=True, beside_restores=size, **pause)
        process = experiment.start(*settings(kind, state_bytes, 5), "recovery.max_restarts=100")
        wait_until(lambda: len(experiment.events("Launched")) == 2)
        experiment.wait_for("CheckpointCommitted", step=4)
        for turn in range(rounds):
            wait_until((folder / "paused-5").exists)
            os.kill(experiment.status()["workers"][turn % REPLICAS]["pid"], signal.SIGKILL)
            (folder / "paused-5").unlink()
            wait_until(lambda: len(noted(folder)) == REPLICAS * (turn + 2))  # noqa: B023
        experiment.go_on(5)
        assert process.wait(300) == 0, experiment.output.read_text()
    all_noted = noted(folder)
    disk, *memory = (all_noted[n : n + REPLICAS] for n in range(0, len(all_noted), REPLICAS))
    assert [ranks[0]["source"] for ranks in (disk, *memory)] == ["disk"] + ["memory"] * rounds
    by_controller = sum(n for name, n in sizes.items() if not name.endswith(".distcp"))

    def slowest(name):
        return statistics.median(max(rank[name] for rank in ranks) for ranks in memory)

    def total(name):
        return statistics.median(sum(rank[name] for rank in ranks) for ranks in memory)

    return {
        "checkpoint_bytes": size,
        "read_ratio": (by_controller + sum(rank["read"] for rank in disk)) / size,
        "disk_seconds": max(rank["seconds"] for rank in disk),
        "fetched_bytes": sum(rank["fetched"] for ranks in memory for rank in ranks),
        "memory_seconds": slowest("seconds"),
        "memory_cpu": total("cpu"),
        **{f"{name}_seconds": slowest(f"{name}_seconds") for name in BASELINES},
        **{f"{name}_cpu": total(f"{name}_cpu") for name in BASELINES},
    }


def noted(folder):
    path = folder / "restores"
    return [*map(json.loads, path.read_text().split("\n")[:-1])] if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.05, help="the size of the state")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["trainer", "loop"])
    arguments = parser.parse_args()
    for kind in [arguments.only] if arguments.only else ["trainer", "loop"]:
        with tempfile.TemporaryDirectory() as folder:
            got = measure(Path(folder), kind, arguments.gigabytes * 1e9, arguments.rounds)
        print(
            f"{kind}: {REPLICAS} replicas, a checkpoint of {got['checkpoint_bytes'] / 1e9:.2f} GB"
        )
        print(
            f"  from disk: {got['disk_seconds']:.2f} s, and {got['read_ratio']:.3f} times the "
            "checkpoint is read (target: at most 1.1)"
        )
        print(f"  from memory: {got['fetched_bytes']} bytes over our own TCP (target: 0)")
        print(f"  from memory: {got['memory_seconds']:.3f} s, against a plain copy and broadcast")
        for name, description in BASELINES.items():
            seconds, cpu = (
                got[f"memory_{unit}"] / got[f"{name}_{unit}"] for unit in ("seconds", "cpu")
            )
            print(f"    {seconds:.2f} times as long, {cpu:.2f} in CPU time, {description}")


if __name__ == "__main__":
    main()
