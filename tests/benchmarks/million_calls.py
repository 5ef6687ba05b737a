"""The controller's memory and the store's keys, over a million calls to another host.

python -m tests.benchmarks.million_calls [--calls N]
"""

import argparse
import multiprocessing
import os
import time

import psutil

from monarch_slurm.actor import Actor, all_hosts, endpoint
from monarch_slurm.actor.host import ProcSettings
from monarch_slurm.actor.network import Hub, Spoke

BATCH = 1000


class Echo(Actor):
    @endpoint
    def echo(self, value):
        return value


def be_other_host(connection_info):
    Spoke(connection_info, 0, "other", "127.0.0.1", ProcSettings()).serve(60)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # for the other host, when the store closes
    batches = parser.parse_args().calls // BATCH
    hub = Hub("127.0.0.1", "head", 1, heartbeat_timeout=60)
    multiprocessing.get_context("spawn").Process(
        target=be_other_host, args=[hub.connection_info]
    ).start()
    echo = all_hosts().spawn_procs().spawn("echo", Echo).echo
    echo.call_one(0).get()
    began = time.perf_counter()
    for batch in range(1, batches + 1):
        assert [f.get() for f in [*map(echo.call_one, range(BATCH))]] == [*range(BATCH)]
        if batch % max(batches // 10, 1) == 0:
            memory = psutil.Process().memory_info().rss / 2**20
            print(f"{batch * BATCH:>9,} calls: {memory:.1f} MiB, {hub.store.num_keys()} keys")
    print(f"{batches * BATCH / (time.perf_counter() - began):,.0f} calls/s", flush=True)
    hub.close()
    os._exit(0)


if __name__ == "__main__":
    main()
