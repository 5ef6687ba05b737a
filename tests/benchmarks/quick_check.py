"""How long the quick check holds a node up, against a fresh interpreter's `import torch`.

python -m tests.benchmarks.quick_check [--rounds N] [--dir FOLDER]

Without GPUs, the second figure is the same process, which then finds none to multiply on.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from monarch_slurm import load_recipe
from monarch_slurm.node.health_check import multiply_on_gpus, quick_check
from monarch_slurm.rundir import RunDir
from tests.support.runs import TINY

TARGET_SECONDS = 5


def import_torch():
    subprocess.run([sys.executable, "-c", "import torch"], check=True)


def timed(check):
    began = time.perf_counter()
    if problem := check():
        sys.exit(f"This node is unfit: {problem}")
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", help="where to put the run directory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        RunDir(folder).create()
        recipe = load_recipe(TINY, [f"run.dir={folder}", "cluster.device=cpu"])
        checks = {
            "import torch": import_torch,
            "quick check, on CPUs": lambda: quick_check(recipe),
            "with the GPUs' process": lambda: quick_check(recipe) or multiply_on_gpus(os.environ),
        }
        import_torch()  # as the agent has, which fills the page cache
        rounds = [[*map(timed, checks.values())] for _ in range(arguments.rounds)]
    medians = [*map(statistics.median, zip(*rounds, strict=True))]
    for name, seconds in zip(checks, medians, strict=True):
        print(f"{name:<24}{seconds:>8.4f} s{seconds / medians[0]:>9.4f} x import torch")
    is_met = max(medians[1:]) < TARGET_SECONDS
    print(f"Target: under {TARGET_SECONDS} s. {'Met' if is_met else 'MISSED'}.")


if __name__ == "__main__":
    main()
