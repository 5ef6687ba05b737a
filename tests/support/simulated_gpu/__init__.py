"""Gives a CPU build of torch simulated `cuda` devices, so that the GPU code runs without a GPU.

    python -m tests.support.simulated_gpu N COMMAND...

Nothing is installed. `building.py` fills a cache folder, and environment variables make every
process that imports torch use it. docs/architecture.md says what the simulation cannot show.
"""

import os

from tests.support.simulated_gpu.building import UnavailableError, build

__all__ = ["UnavailableError", "simulated_count", "variables"]


def simulated_count():
    """How many simulated devices this process has, which is 0 outside a simulation."""
    return int(os.environ.get("SIMULATED_GPUS", 0))


def variables(count):
    """The environment variables that give a process and all its descendants so many devices."""
    folder = build()
    preloaded = [str(folder / "python_path.so"), os.environ.get("LD_PRELOAD")]
    return {
        "SIMULATED_GPUS": str(count),
        "SIMULATED_GPU_FOLDER": str(folder),
        "LD_PRELOAD": ":".join(dict.fromkeys(filter(None, preloaded))),
    }
