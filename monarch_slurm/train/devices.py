"""Decides whether a run trains on GPUs, and with how many workers on each node."""

import torch

from monarch_slurm.actor import Actor, HostMesh, endpoint
from monarch_slurm.errors import InputError
from monarch_slurm.node.gpu_probe import usable_gpu_count
from monarch_slurm.recipe.schema import ClusterSection
from monarch_slurm.rocm.specs import peak_flops


class GpuCounter(Actor):
    """Counts GPUs in a short-lived process, so that no long-lived process opens the devices."""

    @endpoint
    def count(self) -> int:
        return usable_gpu_count()


def count_gpus(hosts: HostMesh, name: str) -> list[int]:
    """The number of usable GPUs on each host."""
    if not (torch.version.hip or torch.version.cuda):
        return [0] * len(hosts)
    procs = hosts.spawn_procs(name=name)
    try:
        return list(procs.spawn(name, GpuCounter).count.call().get().values())
    finally:
        procs.stop()


def choose_device(
    cluster: ClusterSection, gpus: dict[str, int], *, job_has_gpus: bool
) -> tuple[str, int]:
    """The device type and the workers per node, given each host's count of usable GPUs."""
    asked = cluster.device == "gpu" or job_has_gpus
    if cluster.device == "cpu" or not (asked or any(gpus.values())):
        return "cpu", cluster.procs_per_node or 1
    host, fewest = min(gpus.items(), key=lambda item: item[1])
    if not fewest:
        is_gpu_build = torch.version.hip or torch.version.cuda
        cause = (
            "Check the job's GPU request, ROCR_VISIBLE_DEVICES and access to /dev/kfd"
            if is_gpu_build
            else "This is a CPU-only build: install the ROCm one (`make setup TORCH=rocm`)"
        )
        raise InputError(
            f"The run needs GPUs, but torch {torch.__version__} finds no GPU on {host}. {cause}, "
            "or set cluster.device=cpu to train without them."
        )
    if cluster.procs_per_node and cluster.procs_per_node > fewest:
        raise InputError(
            f"cluster.procs_per_node is {cluster.procs_per_node}, but {host} has only {fewest} "
            "GPU(s) for it, and each worker needs its own. Lower it, or set it to auto."
        )
    return "cuda", cluster.procs_per_node or fewest


def device_peak_flops(device: torch.device) -> float | None:
    """The peak bf16 FLOP/s of a known AMD GPU, against which MFU is measured."""
    if device.type != "cuda" or not torch.version.hip:
        return None
    found = torch.cuda.get_device_properties(device)
    return peak_flops(
        found.name, found.gcnArchName, found.multi_processor_count, found.total_memory
    )
