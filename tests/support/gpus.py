"""The devices of a test that is marked `gpu`: the machine's own, or else simulated ones."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

from tests.support import simulated_gpu

ON_ALL_GPUS = ["cluster.device=gpu", "cluster.procs_per_node=auto"]

_PRINT_PROPERTIES = """
import json, torch
torch.cuda.init()
names = "gcnArchName total_memory multi_processor_count pci_domain_id pci_bus_id".split()
devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([{name: getattr(device, name, None) for name in names} for device in devices]))
"""


@dataclass(frozen=True)
class Gpus:
    count: int
    are_simulated: bool


def provide_gpus(monkeypatch, needs=1, simulate=None):
    """`needs` and `simulate` are the arguments of the test's marker."""
    if not torch.cuda.is_available():
        for name, value in simulation_variables(simulate or needs).items():
            monkeypatch.setenv(name, value)
        return Gpus(simulate or needs, are_simulated=True)
    if (count := torch.cuda.device_count()) % needs:
        pytest.skip(f"needs a multiple of {needs} GPUs, and there are {count}")
    return Gpus(count, are_simulated=bool(simulated_gpu.simulated_count()))


def simulation_variables(count):
    try:
        return simulated_gpu.variables(count)
    except simulated_gpu.UnavailableError as error:
        give_up = pytest.fail if os.environ.get("REQUIRE_SIMULATED_GPU") else pytest.skip
        give_up(f"GPUs cannot be simulated here: {error}")


def device_properties(environment=None):
    """What torch says of each device. Another process asks, so that this one holds no memory."""
    command = [sys.executable, "-c", _PRINT_PROPERTIES]
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    return json.loads(output.splitlines()[-1])
