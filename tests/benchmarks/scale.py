"""The real controller, store, journal and policy against many agents that have no workers.

python -m tests.benchmarks.scale [--nodes 128 1024] [--per-node 8] [--seconds 60] [--faults 9]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from monarch_slurm.actor.host.linux import allow_many_descriptors
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.recipe.load import load_recipe
from monarch_slurm.run.liveness import this_process
from monarch_slurm.run.rendezvous import look_up
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events
from monarch_slurm.rundir.journal import Journal
from tests.support.runs import TINY, isolate, wait_until


def start_controller(folder, nodes, per_node):
    settings = [f"run.dir={folder}/run", f"cluster.nodes={nodes}", "cluster.device=cpu"]
    settings += [f"cluster.procs_per_node={per_node}", f"train.global_batch={nodes * per_node}"]
    settings += ["parallel.strategy=hsdp", "train.steps=100000", "data.validation_fraction=0"]
    settings += ["checkpoint.every_steps=null", "checkpoint.every_seconds=45"]
    # With more files, the recipe would outgrow a message, and light agents fetch no large values.
    settings += ["recovery.max_restarts=100", "data.files=${python_stdlib:}/a*.py"]
    launch = check_launch(load_recipe(TINY, settings), nodes)
    rundir = launch.rundir
    launch.claim()
    started = events.JobStarted(nodes=nodes, **this_process())
    epoch = Journal.claim(rundir, RunState.read(rundir).record, started).epoch
    command = [sys.executable, *os.environ.get("PROFILER", "").split(), "-m"]
    command += ["monarch_slurm.controller", str(rundir), str(epoch), str(os.getpid())]
    return rundir, epoch, psutil.Popen(command)


def measure(folder, nodes, per_node, seconds, faults):
    from tests.benchmarks.light_agents import Fleet

    allow_many_descriptors()
    rundir, epoch, controller = start_controller(folder, nodes, per_node)
    try:
        fleet = Fleet(wait_until(lambda: look_up(rundir, epoch)), nodes, per_node)
        wait_until(lambda: fleet.step > 2 and fleet.snapshot)
        print("Training.", file=sys.stderr)
        recoveries = [recover(fleet, fault * 37 % nodes) for fault in range(faults)]
        before, began = sum(controller.cpu_times()[:2]), time.monotonic()
        time.sleep(seconds)
        cores = (sum(controller.cpu_times()[:2]) - before) / (time.monotonic() - began)
        history = RunState.read(rundir)
        assert [item.action for item in history.recoveries] == ["restart"] * faults
        assert history.generation.source == "memory"
        peak = Path(f"/proc/{controller.pid}/status").read_text().split("VmHWM:")[1].split()[0]
        return {
            "nodes": nodes,
            "workers": nodes * per_node,
            "cores": round(cores, 3),
            "peak_gib": round(int(peak) / 2**20, 2),
            "release_seconds": round(statistics.median(recoveries), 3),
            "longest_release_seconds": round(max(recoveries), 3),
            "saves": len(history.save_seconds),
        }
    finally:
        controller.kill()
        controller.wait()


def recover(fleet, node):
    """From an agent's report of a death until the last agent has been granted steps anew."""
    began = time.monotonic()
    fleet.agents[node].lose_a_worker()

    def released():
        times = [*fleet.released.copy().values()]
        return len(times) == fleet.nodes and min(times) > began and max(times)

    seconds = wait_until(released) - began
    first = fleet.snapshot.position.step
    wait_until(lambda: fleet.granted > first + 2 and fleet.step > first + 1)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[128, 256, 512, 1024])
    parser.add_argument("--per-node", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--faults", type=int, default=9)
    options = parser.parse_args()
    isolate()
    if len(options.nodes) == 1:
        with tempfile.TemporaryDirectory() as folder:
            details = (options.per_node, options.seconds, options.faults)
            print(json.dumps(measure(folder, options.nodes[0], *details)), flush=True)
        return
    results = []
    for nodes in options.nodes:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--nodes", str(nodes)]
        results.append(json.loads(subprocess.check_output(command).splitlines()[-1]))
        print(results[-1], flush=True)
    first, last = results[0], results[-1]
    growth = last["release_seconds"] / first["release_seconds"]
    print(f"{last['nodes'] / first['nodes']:g} times the nodes take {growth:.1f} times as long.")


if __name__ == "__main__":
    main()
