"""One system's part in `actors`: `python actor_probe.py SYSTEM MEASUREMENT` prints JSON."""

import importlib
import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

SYSTEM, MEASUREMENT = sys.argv[1:]


class Behaviour:
    def __init__(self, imports):
        for name in imports:
            importlib.import_module(name)

    def echo(self, value):
        return value

    def pid(self):
        return os.getpid()

    def consume(self, tensor):
        return int(tensor.max())  # reads every byte

    def hang(self):
        time.sleep(1000)


METHODS = ["echo", "pid", "consume", "hang"]


class MonarchLike:
    def __init__(self):
        self.api = importlib.import_module(f"{SYSTEM}.actor")
        self.api.unhandled_fault_hook = lambda failure: None
        marked = {name: self.api.endpoint(getattr(Behaviour, name)) for name in METHODS}
        self.cls = type("Probe", (self.api.Actor,), {"__init__": Behaviour.__init__, **marked})

    def spawn(self, count, imports=()):
        return self.api.this_host().spawn_procs({"gpus": count}).spawn("probe", self.cls, imports)

    def one(self, mesh, method):
        return getattr(mesh, method).call_one

    def wait(self, futures):
        return [future.get() for future in futures]

    def all(self, mesh, method, *args):
        return getattr(mesh, method).call(*args).get()


class Ray:
    def __init__(self):
        import ray

        ray.init(num_cpus=os.cpu_count(), include_dashboard=False, logging_level="ERROR")
        self.cls, self.wait = ray.remote(num_cpus=0)(Behaviour), ray.get

    def spawn(self, count, imports=()):
        return [self.cls.remote(imports) for _ in range(count)]

    def one(self, mesh, method):
        return getattr(mesh[0], method).remote

    def all(self, mesh, method, *args):
        return self.wait([getattr(actor, method).remote(*args) for actor in mesh])


def median_seconds(work, repeats):
    times = []
    for _ in range(repeats + repeats // 5):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[-repeats:])


def calls(system):
    echo = system.one(system.spawn(1), "echo")
    results = {
        "round trip to 1 actor, ms": 1e3 * median_seconds(lambda: system.wait([echo(1)]), 2000)
    }
    burst = median_seconds(lambda: system.wait([echo(n) for n in range(5000)]), 5)
    results["pipelined calls/s"] = 5000 / burst
    for count in (4, 16):
        mesh = system.spawn(count)
        seconds = median_seconds(lambda mesh=mesh: system.all(mesh, "echo", 1), 500)
        results[f"call to {count} actors, ms"] = 1e3 * seconds
    return results


def tensors(system):
    import torch

    consume = system.one(system.spawn(1, ["torch"]), "consume")
    tensor = torch.rand(16 * 2**20)
    return {
        "64 MiB tensors, MiB/s": 64 / median_seconds(lambda: system.wait([consume(tensor)]), 20)
    }


def deaths(system):
    times = []
    for _ in range(5):
        mesh = system.spawn(1, ["torch"])
        [pid] = system.wait([system.one(mesh, "pid")()])
        pending = system.one(mesh, "hang")()
        time.sleep(0.5)
        began = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        try:
            system.wait([pending])
        except Exception:
            times.append(time.perf_counter() - began)
    return {"kill reported, ms": 1e3 * statistics.median(times)}


def start(system):
    mesh = system.spawn(4, ["torch"])
    system.all(mesh, "echo", 1)
    results = {"start to first reply of 4, s": time.time() - float(os.environ["STARTED_AT"])}

    import psutil

    def cpu_seconds(processes):
        tasks = [f"/proc/{p.pid}/task/{thread.id}" for p in processes for thread in p.threads()]
        return sum(int(Path(task, "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    time.sleep(3)
    helpers = psutil.Process().children(recursive=True)
    helpers = [process for process in helpers if process.status() != psutil.STATUS_ZOMBIE]
    before = cpu_seconds(helpers)
    time.sleep(5)
    results["idle CPU, % of a core"] = max(cpu_seconds(helpers) - before, 0) / 5 * 100
    everyone = [psutil.Process(), *helpers]
    results["idle memory (PSS), MiB"] = sum(p.memory_full_info().pss for p in everyone) / 2**20
    return results


if __name__ == "__main__":
    measured = globals()[MEASUREMENT](Ray() if SYSTEM == "ray" else MonarchLike())
    print("\nRESULT", json.dumps(measured), flush=True)
