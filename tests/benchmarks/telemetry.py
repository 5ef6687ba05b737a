"""The share of one core that an agent spends on the sensors of 8 GPUs. The target is under 1%.

By default the files are synthetic, so the driver's own time to answer is left out. On a node with
AMD GPUs, `--sysfs /sys` counts it.
"""

import argparse
import pickle
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

from monarch_slurm.node import service
from monarch_slurm.recipe.schema import ClusterSection, Recipe
from tests.rocm.trees import small_node

TARGET = 0.01
BLOCKS = ("umc", "gfx", "sdma", "mmhub", "pcie_bif", "hdp", "xgmi_wafl")
FILES = {
    **dict.fromkeys(["gpu_busy_percent", "mem_busy_percent"], 50),
    **dict.fromkeys(["mem_info_vram_used", "mem_info_vram_total"], 2**37),
    **{f"hwmon/hwmon0/temp{sensor}_input": 60_000 for sensor in (1, 2, 3)},
    **{f"ras/{block}_err_count": "ue: 0\nce: 0" for block in BLOCKS},
    "hwmon/hwmon0/power1_input": 500_000_000,
}


def cpu_seconds_of_a_call(request):
    """As the agent serves it: on a new thread, from one pickle to another."""
    began = time.process_time()
    thread = threading.Thread(target=lambda: pickle.dumps(pickle.loads(request)()))
    thread.start()
    thread.join()
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sysfs")
    sysfs = parser.parse_args().sysfs
    with tempfile.TemporaryDirectory() as folder:
        sysfs = sysfs or str(small_node(Path(folder), 8, FILES))
        recipe = Recipe(cluster=ClusterSection(sysfs=sysfs))
        service.NodeService.current = service.NodeService(recipe, {})
        first, *later = [cpu_seconds_of_a_call(pickle.dumps(service.sensors)) for _ in range(200)]
        if service.sensors() is None:
            sys.exit(f"{sysfs} shows no GPUs.")
    cost, period = statistics.mean(later), recipe.cluster.telemetry_seconds
    print(f"CPU for the first reading, with the topology: {1e3 * first:.1f} ms")
    print(f"CPU for each later one: {1e3 * cost:.2f} ms")
    print(f"share of one core at one every {period:g} s: {cost / period:.3%} (target {TARGET:.0%})")
    sys.exit(cost / period >= TARGET)


if __name__ == "__main__":
    main()
