"""What the product finds out about a machine's GPUs agrees with torch and with the kernel."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from monarch_slurm.rundir import RunDir
from tests.support.gpus import ON_ALL_GPUS, device_properties
from tests.support.runs import wait_until, workers_import_from

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# A CPU would need many minutes for the sizes at which the doctor times a GPU.
SMALL_EXERCISES = """
from monarch_slurm.doctor import probes
from monarch_slurm.node import gpu_probe
gpu_probe._TIMED_SIZE_ON_GPU, probes.MESSAGE_BYTES["cuda"] = 128, 2**21
"""
QUICK_CHECK = """
import sys
from monarch_slurm import load_recipe
from monarch_slurm.node.health_check import quick_check
print(quick_check(load_recipe(sys.argv[1], sys.argv[2:])))
"""
LAST_GPU_MULTIPLIES_WRONGLY = """
import torch
def multiply(left, right):
    is_faulty = left.is_cuda and left.device.index == torch.cuda.device_count() - 1
    return torch.mm(left, right) + int(is_faulty)
torch.Tensor.__matmul__ = multiply
"""
HANDLE_TO_DEVICE_MEMORY = """
import torch
from monarch_slurm.rdma import RDMABuffer
owned, copy = torch.arange(9.0, device="cuda"), torch.zeros(9, device="cuda")
handle = RDMABuffer(owned)
handle.write_from(-torch.ones(2, device="cuda")).get(60)
handle.read_into(copy).get(60)
print([owned.tolist(), copy.tolist()])
"""

needs_rocm = pytest.mark.skipif(not torch.version.hip, reason="needs an AMD GPU")


def granted_gpus(experiment):
    """By `doctor --topology`, in torch's order."""
    result = experiment.cli("doctor", "--topology", "--json")
    assert result.returncode == 0, result.stderr
    granted = [gpu for gpu in json.loads(result.stdout)["gpus"] if gpu["granted"]]
    return sorted(granted, key=lambda gpu: gpu["torch_index"])


def cpus_of_numa_node(number):
    folder = Path(f"/sys/devices/system/node/node{number}")
    return {int(path.name[3:]) for path in folder.glob("cpu[0-9]*")}


def at_start_of_workers(experiment, code):
    """The setting that makes each worker's interpreter run this code first."""
    (folder := experiment.folder / "startup").mkdir()
    (folder / "sitecustomize.py").write_text(code)
    return workers_import_from(folder)


def last_line_of(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.splitlines()[-1]


@pytest.mark.gpu(simulate=2)
def test_doctor_passes_this_machine(experiment, gpus):
    experiment.env["SLURM_CONF"] = os.devnull  # with no Slurm to ask, it checks this machine
    settings = [*experiment.overrides, *ON_ALL_GPUS]
    if gpus.are_simulated:
        settings.append(at_start_of_workers(experiment, SMALL_EXERCISES))
    result = experiment.cli("doctor", "--json", experiment.recipe, *settings)
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)["findings"]
    passed = {item["check"]: item["text"] for item in found if item["level"] == "ok"}
    assert f"right on {gpus.count} GPU(s)" in passed["multiply"]
    if torch.version.hip:
        assert "gfx" in passed, found
    if gpus.count > 1:
        assert "within a node" in passed["all-reduce"]
        (transport,) = [item["text"] for item in found if item["check"] == "transport"]
        assert ("does not say" in transport) == gpus.are_simulated  # only RCCL writes that log


@pytest.mark.gpu(simulate=4)
def test_the_quick_check_passes_and_names_a_gpu_that_multiplies_wrongly(experiment, gpus):
    RunDir(experiment.dir).create()
    check = [sys.executable, "-c", QUICK_CHECK, experiment.recipe, *experiment.overrides]
    assert last_line_of(experiment.call(*check, *ON_ALL_GPUS)) == "None"
    fault = at_start_of_workers(experiment, LAST_GPU_MULTIPLIES_WRONGLY)
    verdict = last_line_of(experiment.call(*check, *ON_ALL_GPUS, fault))
    assert verdict.startswith(f"GPU {gpus.count - 1}: 262144 of 262144 values"), verdict


def test_a_handle_to_device_memory(experiment):
    result = experiment.call(sys.executable, "-c", HANDLE_TO_DEVICE_MEMORY)
    assert json.loads(last_line_of(result)) == [[-1, -1, *range(2, 9)]] * 2


@needs_rocm
@pytest.mark.parametrize("is_reversed", [False, pytest.param(True, marks=pytest.mark.gpu(needs=2))])
def test_the_topology_is_what_torch_sees(experiment, is_reversed):
    if is_reversed:
        numbers = [str(gpu["index"]) for gpu in granted_gpus(experiment)]
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            experiment.env.pop(name, None)
        experiment.env["ROCR_VISIBLE_DEVICES"] = ",".join(reversed(numbers))
    seen = device_properties(experiment.env)
    for ours, theirs in zip(granted_gpus(experiment), seen, strict=True):
        assert ours["gfx"] == theirs["gcnArchName"].partition(":")[0]
        # torch counts an RDNA GPU's compute units in pairs.
        assert ours["compute_units"] / theirs["multi_processor_count"] in (1, 2)
        if ours["memory_bytes"]:  # an APU may have none of its own
            assert ours["memory_bytes"] == pytest.approx(theirs["total_memory"], rel=0.05)
        if theirs["pci_bus_id"] is not None:  # older releases of torch do not tell
            place = [int(part, 16) for part in ours["pci"].split(":")[:2]]
            assert place == [theirs["pci_domain_id"], theirs["pci_bus_id"]]


@needs_rocm
def test_each_worker_is_bound_near_a_gpu_of_its_own(experiment):
    gpus, allowed = granted_gpus(experiment), os.sched_getaffinity(0)
    experiment.plant(hold_at=5)
    process = experiment.start(*ON_ALL_GPUS, "train.steps=8")
    workers = experiment.wait_until_held()["workers"]
    record = experiment.dir / "generations/1.json"
    wait_until(record.exists)
    (node,) = json.loads(record.read_text())["nodes"]
    assert sorted(seat["device"] for seat in node["seats"]) == list(range(len(gpus)))
    for worker, seat in zip(workers, node["seats"], strict=True):
        gpu, cores = gpus[seat["device"]], os.sched_getaffinity(worker["pid"])
        assert seat["pci"] == gpu["pci"]
        assert cores == set(seat["cores"]) <= allowed
        near = cpus_of_numa_node(gpu["numa_node"]) & allowed
        sharing = sum(other["numa_node"] == gpu["numa_node"] for other in gpus)
        if len(near) >= 8 * sharing:  # else it is given far cores too
            assert cores <= near
    experiment.release()
    assert process.wait(400) == 0


@needs_rocm
def test_telemetry_reads_the_gpus_that_train(experiment):
    endless = ["train.steps=1000000", "checkpoint.every_steps=null"]
    process = experiment.start(*ON_ALL_GPUS, *endless, "cluster.telemetry_seconds=0.5")
    trained_at = experiment.wait_for("TrainingResumed")["time"]

    def fresh_health():
        health = experiment.status()["health"]
        return health and health["time"] > trained_at + 2 and health

    (node,) = wait_until(fresh_health, timeout=60)["nodes"].values()
    assert 0 < node["memory_used_bytes"] < node["memory_total_bytes"]
    assert 0 <= node["utilization"] <= 100
    assert node["temperature_celsius"] is None or 5 < node["temperature_celsius"] < 120
    assert node["power_watts"] is None or 1 < node["power_watts"] < 2000 * torch.cuda.device_count()
    assert experiment.cli("stop", experiment.dir).returncode == process.wait(120) == 0
    assert experiment.curve("gpu/memory_used_gib")
    assert experiment.status()["recoveries"] == []
