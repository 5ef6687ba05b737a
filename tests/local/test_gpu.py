"""The acceptance suite for a machine with GPUs: `pytest -m gpu`, with nothing else on them."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from monarch_slurm import load_recipe
from monarch_slurm.node.checkup import quick_check
from monarch_slurm.rundir import RunDir
from tests.support.reference import train_plainly
from tests.support.runs import REPOSITORY, Experiment, wait_until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

ON_ALL_GPUS = ["cluster.device=gpu", "cluster.procs_per_node=auto"]
# In a process of its own, so that the suite's holds no memory on the GPUs.
TORCH_VIEW = """
import json, torch
torch.cuda.init()
names = "gcnArchName total_memory multi_processor_count pci_domain_id pci_bus_id".split()
devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print(json.dumps([{name: getattr(device, name, None) for name in names} for device in devices]))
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


def test_doctor_passes_this_machine(experiment):
    experiment.env["SLURM_CONF"] = os.devnull  # with no Slurm to ask, it checks this machine
    result = experiment.cli(
        "doctor", "--json", experiment.recipe, *experiment.overrides, *ON_ALL_GPUS
    )
    assert result.returncode == 0, result.stdout + result.stderr
    found = json.loads(result.stdout)["findings"]
    passed = {item["check"]: item["text"] for item in found if item["level"] == "ok"}
    assert f"right on {torch.cuda.device_count()} GPU(s)" in passed["multiply"]
    if torch.version.hip:
        assert "gfx" in passed, found
    if torch.cuda.device_count() > 1:
        assert "within a node" in passed["all-reduce"]
        (transport,) = [item["text"] for item in found if item["check"] == "transport"]
        assert "does not say" not in transport


def test_the_quick_check_passes(experiment):
    RunDir(experiment.dir).create()
    settings = [*experiment.overrides, *ON_ALL_GPUS]
    assert quick_check(load_recipe(experiment.recipe, settings)) is None


@needs_rocm
@pytest.mark.parametrize("is_reversed", [False, True])
def test_the_topology_is_what_torch_sees(experiment, is_reversed):
    if is_reversed:
        if torch.cuda.device_count() < 2:
            pytest.skip("needs two GPUs")
        numbers = [str(gpu["index"]) for gpu in granted_gpus(experiment)]
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            experiment.env.pop(name, None)
        experiment.env["ROCR_VISIBLE_DEVICES"] = ",".join(reversed(numbers))
    result = experiment.call(sys.executable, "-c", TORCH_VIEW)
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout.splitlines()[-1])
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


def test_a_killed_worker_comes_back_from_memory_bit_for_bit(tmp_path, experiment):
    settings = [*ON_ALL_GPUS, "train.deterministic=true", "checkpoint.every_steps=null"]
    undisturbed = Experiment(tmp_path / "undisturbed", *settings)
    assert (result := undisturbed.run()).returncode == 0, result.stdout
    experiment.plant(hold_at=50, step_seconds=0.1)  # long enough for snapshots to be taken
    process = experiment.start(*settings)
    os.kill(experiment.wait_until_held()["workers"][-1]["pid"], signal.SIGKILL)
    experiment.release()
    assert process.wait(400) == 0
    assert [item["cause"] for item in experiment.status()["recoveries"]] == ["worker_died"]
    resumed = experiment.events("GenerationStarted")[-1]
    assert (resumed["source"], resumed["step"] > 0) == ("memory", True)
    experiment.assert_same_result_as(undisturbed)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gpus_match_a_plain_cpu_loop(experiment, strategy):
    result = experiment.run(
        *ON_ALL_GPUS, "train.precision=fp32", "train.steps=12", f"parallel.strategy={strategy}"
    )
    assert result.returncode == 0, result.stdout
    assert experiment.events("GenerationStarted")[0]["device"] == "cuda"
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=1e-3)


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path):
    settings = [*ON_ALL_GPUS, "train.deterministic=true", "optimizer.schedule_steps=60"]
    undisturbed, resumed = (Experiment(tmp_path / name, *settings) for name in "ab")
    assert undisturbed.run().returncode == 0
    assert resumed.run("train.steps=25").returncode == 0
    assert resumed.run().returncode == 0
    resumed.assert_same_result_as(undisturbed)


def test_a_rehearsal_on_gpus(experiment):
    settings = ["cluster.device=gpu", "cluster.procs_per_node=auto", "train.deterministic=true"]
    result = experiment.cli("rehearse", experiment.recipe, *experiment.overrides, *settings)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_handle_to_device_memory():
    from monarch_slurm.rdma import RDMABuffer

    owned, copy = torch.arange(9.0, device="cuda"), torch.zeros(9, device="cuda")
    handle = RDMABuffer(owned)
    handle.write_from(-torch.ones(2, device="cuda")).get(60)
    handle.read_into(copy).get(60)
    assert copy.tolist() == owned.tolist() == [-1, -1, *range(2, 9)]


@pytest.mark.parametrize(
    "more", ["train.compile=true", "data.mask_documents=true", "parallel.tensor=2"]
)
def test_bf16_on_gpus_follows_fp32(experiment, more):
    if "tensor" in more and torch.cuda.device_count() % 2:
        pytest.skip("needs an even number of GPUs")
    settings = ["train.steps=12", "train.activation_checkpointing=selective", more]
    assert (result := experiment.run(*ON_ALL_GPUS, *settings)).returncode == 0, result.stdout
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=0.05)
    assert experiment.texts("samples/0")


def test_a_task_with_dropout_and_batch_norm_rehearses_on_gpus(experiment):
    settings = [
        *ON_ALL_GPUS,
        f"run.task={REPOSITORY}/recipes/examples/shapes.py:Shapes",
        "train.deterministic=true",
    ]
    result = experiment.cli("rehearse", experiment.recipe, *experiment.overrides, *settings)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("mode", ["recovery.scope=replica", "parallel.strategy=diloco"])
def test_replicas_leave_a_blocked_collective_on_gpus(experiment, mode):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    experiment.plant(hold_at=15)
    process = experiment.start(*ON_ALL_GPUS, mode, "recovery.hang_timeout=120")
    os.kill(experiment.wait_until_held(10)["workers"][1]["pid"], signal.SIGKILL)
    experiment.release()
    assert process.wait(400) == 0
    assert [item["action"] for item in experiment.status()["recoveries"]] == ["replica"]
