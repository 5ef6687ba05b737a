"""Judges a node's memory limits, its kernel's settings and its view of the run directory."""

from collections.abc import Collection, Iterator, Sequence

from monarch_slurm.doctor.findings import EXCLUDE, Finding, broken, gib, ok, warning
from monarch_slurm.doctor.survey import HostFacts
from monarch_slurm.rocm.gpus import products_in
from monarch_slurm.rocm.presets import PRESETS, preset_names, presets_conflict

SHARE_DIRECTORY = "Put run.dir on storage that every node, and any container, mounts for writing."


def judge_directory(host: HostFacts) -> Finding:
    """Check that a node can write to the run directory."""
    if host.directory_problem:
        fix = f"{SHARE_DIRECTORY} If only this node lacks it: {EXCLUDE}"
        return broken("run.dir", host.directory_problem, fix, host.name)
    return ok("run.dir", "the nodes share it, and can write to it", host.name)


def judge_memory(hosts: Sequence[HostFacts], needed: int, for_snapshots: int) -> Iterator[Finding]:
    """Compare free host memory with the plan's sizes, which are 0 without a plan.

    Those sizes include allowances, so a shortage is only a warning.
    """
    free = {host.name: host.free_memory for host in hosts if host.free_memory is not None}
    fix = "Raise slurm.extra.mem; 0 asks for all of a node's memory."
    short = [name for name, room in free.items() if room < needed]
    tight = [name for name, room in free.items() if needed <= room < needed + for_snapshots]
    if short:
        least = gib(min(free.values()))
        text = f"the job may use {least} of memory, and the plan expects {gib(needed)}"
        yield warning("memory", text, fix, *short)
    if tight:
        text = f"snapshots lack their {gib(for_snapshots)}, so restarts will read the disk"
        yield warning("memory", text, fix, *tight)
    if free and not (short or tight):
        planned = f"; the plan expects {gib(needed + for_snapshots)}" if needed else ""
        yield ok("memory", f"the job may use {gib(min(free.values()))} a node{planned}")


def judge_kernel(host: HostFacts) -> Iterator[Finding]:
    """Check the kernel's settings on a node with AMD GPUs."""
    if host.fabric and host.locked_memory is not None:
        yield warning(
            "memory",
            f"locked memory is limited to {gib(host.locked_memory)}, and RDMA pins its buffers",
            "Add --propagate=NONE to slurm.srun_args, so that the login node's limit stays "
            "behind, or ask the site for an unlimited memlock.",
            host.name,
        )
    if host.balances_numa:
        text = "automatic NUMA balancing is on, which makes collectives uneven"
        yield warning("kernel", text, "Ask the site for kernel.numa_balancing=0.", host.name)
    if host.kernel_arguments is not None and "iommu=pt" not in host.kernel_arguments.split():
        text = "the kernel was started without iommu=pt, so RCCL may hang"
        yield warning("kernel", text, "If it does, ask the site to boot with it.", host.name)


def suggest_presets(
    chosen: Collection[str], gpu_names: Collection[str], fabrics: Collection[str | None]
) -> Iterator[Finding]:
    """Suggest the presets that suit the hardware. `fabrics` is empty for a job of one node."""
    words = preset_names(chosen)
    covered = {*words, *(PRESETS[word].fabric for word in words if word in PRESETS)}
    found = {*products_in(" ".join(gpu_names)), *filter(None, fabrics)}
    if fitting := sorted((found & PRESETS.keys()) - covered):
        kept: list[str] = []
        for name in filter(PRESETS.__contains__, [*words, *fitting]):  # The last one wins.
            kept = [*(k for k in kept if not presets_conflict(PRESETS[k], PRESETS[name])), name]
        setting = f"cluster.presets=[{','.join(kept)}]"
        yield ok("presets", f"this hardware has presets. Compare the figures with {setting}")
