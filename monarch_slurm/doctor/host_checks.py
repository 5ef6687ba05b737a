"""Reads facts on each node, and judges its memory, kernel, versions, GPUs and RCCL transports.

The `read_` functions run on the node. The `judge_` functions turn what they return into findings.
"""

import contextlib
import os
import re
import resource
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.actor import current_runtime
from monarch_slurm.doctor.findings import EXCLUDE, Finding, broken, gib, ok, warning
from monarch_slurm.node.health_check import directory_problem, kfd_problem
from monarch_slurm.node.versions import INSTALL_ROCM_TORCH, TorchBuild, read_versions, torch_build
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.presets import PRESETS, preset_names, presets_conflict
from monarch_slurm.rocm.specs import products_in
from monarch_slurm.rundir import RunDir


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    """What can be read on a node without starting its GPUs."""

    name: str
    versions: dict[str, str | None]
    build: TorchBuild | None = None
    granted_gpus: int = 0
    """How many GPUs Slurm has given the job on this node."""
    kfd_problem: str | None = None
    directory_problem: str | None = None
    free_memory: int | None = None
    locked_memory: int | None = None
    """The limit on locked memory in bytes, or None if there is none."""
    balances_numa: bool = False
    kernel_arguments: str | None = None
    fabric: str | None = None


@dataclass(frozen=True)
class GpuFacts:
    """What torch reports of a node's GPUs."""

    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    """Each GPU's gfx target. There are none on other makers' GPUs."""
    built_for: tuple[str, ...] = ()
    masks: str = ""


def read_host_facts(recipe: Recipe, directories: list[str]) -> HostFacts:
    """Read this node's facts. It runs in the node's agent."""
    from monarch_slurm.checkpoint.snapshot_store import free_bytes

    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    problems = (directory_problem(RunDir(directory)) for directory in directories)
    return HostFacts(
        name=current_runtime().host_name,
        versions=read_versions(recipe),
        build=torch_build(),
        granted_gpus=int(os.environ.get("SLURM_GPUS_ON_NODE") or 0),
        kfd_problem=kfd_problem(),
        directory_problem=next(filter(None, problems), None),
        free_memory=free_bytes(),
        locked_memory=None if locked == resource.RLIM_INFINITY else locked,
        balances_numa=_read(Path("/proc/sys/kernel/numa_balancing")) not in (None, "0"),
        kernel_arguments=_read(Path("/proc/cmdline")),
        fabric=find_fabric(Path(recipe.cluster.sysfs)),
    )


def read_gpu_facts() -> GpuFacts:
    """Ask torch about this node's GPUs. It needs its own process, which may abort or freeze."""
    import torch

    from monarch_slurm.node.gpu_probe import usable_gpu_count

    masks = " ".join(f"{n}={v}" for n, v in os.environ.items() if n.endswith("_VISIBLE_DEVICES"))
    devices = [*map(torch.cuda.get_device_properties, range(usable_gpu_count()))]
    targets = [device.gcnArchName.partition(":")[0] for device in devices if torch.version.hip]
    names = tuple(device.name for device in devices)
    return GpuFacts(names, tuple(targets), tuple(torch.cuda.get_arch_list()), masks)


def find_fabric(sysfs: Path) -> str | None:
    """Return the preset's name for the fast network that this node has an active card for."""
    if any(sysfs.glob("class/cxi/*")):
        return "slingshot"
    layers = {
        _read(port / "link_layer")
        for port in sysfs.glob("class/infiniband/*/ports/*")
        if "ACTIVE" in (_read(port / "state") or "")
    }
    return "infiniband" if "InfiniBand" in layers else "roce" if "Ethernet" in layers else None


def _read(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text().strip()
    return None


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


_MUST_AGREE = ("python", "torch", "rocm", "hip", "rccl", "monarch-slurm")
_RELEASES = ((5, 6), (5, 7), (6, 0), (6, 1), (6, 2), (6, 3), (6, 4), (7, 0), (7, 1), (7, 2))
"""Later releases (7.14, 7.15, 10.0) are not numbered consecutively, so each counts as the next."""
_DRIVER_RELEASES = {
    (6, 1): (5, 6),
    (6, 2): (5, 7),
    (6, 3): (6, 0),
    (6, 7): (6, 1),
    (6, 8): (6, 2),
    (6, 10): (6, 3),
    (6, 12): (6, 4),
    (6, 14): (7, 0),
    (6, 16): (7, 1),
}
"""The ROCm release with which each series of AMD's packaged amdgpu module first came.

From the versions of the amdgpu-dkms packages: 6.10.5.60304 is module 6.10.5 of ROCm 6.3.4. Those
of ROCm 7 end in the driver's own release instead: 30.10 came with 7.0, and 30.20 with 7.1.
"""


def judge_versions(versions: Mapping[str, Mapping[str, str | None]]) -> Iterator[Finding]:
    """Name the nodes whose versions differ from the majority's. `versions` is keyed by node."""
    common = {}
    for part in next(iter(versions.values()), ()):
        found = {node: known.get(part) for node, known in versions.items()}
        usual, count = Counter(found.values()).most_common(1)[0]
        if count == len(found) and usual:
            common[part] = usual
        for node, version in found.items():
            if version == usual:
                continue
            others = f"{count} node(s) have {usual or 'none'}"
            text = f"its {part} is {version or 'absent'}, and {others}"
            if part in _MUST_AGREE:
                fix = "Put the environment on shared storage, or use slurm.container."
                yield broken("versions", text, fix, node)
            else:
                yield warning("versions", text, "If it misbehaves, tell the site.", node)
    if common:
        listed = ", ".join(f"{part} {version}" for part, version in common.items())
        yield ok("versions", f"on all {len(versions)} node(s): {listed}")


def judge_driver(node: str, rocm: str | None, driver: str | None) -> Iterator[Finding]:
    """Check the driver against torch's ROCm release.

    AMD tests a driver with the ROCm releases up to two away, and since 6.4 up to a year away.
    """
    build, partner = _series(rocm), _DRIVER_RELEASES.get(_series(driver))
    unknown = f"amdgpu {driver or 'unknown'} with ROCm {rocm}: only the multiply tests this pair"
    is_later = build > _RELEASES[-1]
    if partner is None or not (build in _RELEASES or is_later):
        yield ok("driver", unknown, node)
        return
    position = len(_RELEASES) if is_later else _RELEASES.index(build)
    distance = abs(position - _RELEASES.index(partner))
    if distance <= (2 if max(build, partner) < (6, 4) else 3):
        suits = f"amdgpu {driver} suits torch's ROCm {rocm}"
        yield ok("driver", unknown if is_later else suits, node)
        return
    far = f"{'at least ' if is_later else ''}{distance} releases from the driver"
    release = ".".join(map(str, partner))
    text = f"torch is built for ROCm {rocm}, {far} (amdgpu {driver}, of ROCm {release})"
    fix = f"If the GPUs fault or hang, use a torch built for a ROCm nearer to {release}."
    yield warning("driver", text, fix, node)


def _series(version: str | None) -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", version or "")
    return (int(match[1]), int(match[2])) if match else (0, 0)


def judge_access(host: HostFacts) -> Iterator[Finding]:
    """Check that torch can reach the GPUs of a node, for a run that needs them."""
    if host.build is None or host.build.is_cpu_only:
        text = f"the run needs GPUs, and torch {host.versions['torch']} is a CPU-only build"
        yield broken("torch", text, f"{INSTALL_ROCM_TORCH} Or set cluster.device=cpu.")
    elif host.build.hip and host.kfd_problem:
        fix = (
            "Ask for GPUs with slurm.gpus_per_node. The amdgpu driver must be loaded, a container "
            "must be given /dev/kfd and /dev/dri, and you may need the render or video group."
        )
        yield broken("gpus", host.kfd_problem, fix, host.name)
    elif not host.build.hip and not host.kfd_problem:
        text = f"there are AMD GPUs, and torch {host.build.version} is built for others"
        yield broken("torch", text, INSTALL_ROCM_TORCH)


def judge_idle_gpus(hosts: Sequence[HostFacts]) -> Iterator[Finding]:
    """Warn of AMD GPUs that would stay idle, if the run asks for none and torch finds none."""
    if idle := [host.name for host in hosts if not host.kfd_problem]:
        text = "it has the driver for AMD GPUs, but torch finds none, so the run would use CPUs"
        fix = f"Ask for them with slurm.gpus_per_node. If that is done: {INSTALL_ROCM_TORCH}"
        yield warning("gpus", text, fix, *idle)
    else:
        yield ok("gpus", "none are asked for or found, so these checks ran on CPUs, with gloo")


def judge_gpus(gpus: Mapping[str, GpuFacts], procs_per_node: int | None) -> Iterator[Finding]:
    """Check the number and the models of each node's GPUs. `gpus` is keyed by node."""
    expected = procs_per_node or max([1, *(len(facts.names) for facts in gpus.values())])
    usual = Counter(name for facts in gpus.values() for name in facts.names).most_common(1)
    for node, facts in gpus.items():
        if len(facts.names) < expected:
            masks = f", with {facts.masks}" if facts.masks else ""
            yield broken(
                "gpus",
                f"torch finds {len(facts.names)} GPU(s) and not {expected}{masks}",
                "Check slurm.gpus_per_node and cluster.procs_per_node, and unset your own "
                f"*_VISIBLE_DEVICES. If other nodes are whole: {EXCLUDE}",
                node,
            )
        elif others := set(facts.names) - {usual[0][0]}:
            text = f"it has {', '.join(sorted(others))}, and most GPUs are {usual[0][0]}"
            fix = "The slowest sets the pace. Name one type in slurm.gpus_per_node."
            yield warning("gpus", text, fix, node)
        else:
            yield ok("gpus", f"{len(facts.names)} x {usual[0][0]} a node", node)
        yield from judge_targets(node, facts.targets, facts.built_for)


def judge_targets(node: str, targets: Sequence[str], built_for: Sequence[str]) -> Iterator[Finding]:
    """Check that torch was built for the gfx targets of a node's GPUs."""
    built = [name.partition(":")[0] for name in built_for]
    for target in sorted(set(targets)):
        if target in built:
            yield ok("gfx", f"torch has kernels for {target}", node)
            continue
        text = f"the GPUs are {target}, and torch has kernels for {', '.join(built) or 'none'}"
        fix = f"Install a torch built for {target}. HSA_OVERRIDE_GFX_VERSION is no safe way round."
        # A generic target covers a family of GPUs, so the matrix multiply check decides.
        is_uncertain = not built or any(name.endswith("-generic") for name in built)
        yield (warning if is_uncertain else broken)("gfx", text, fix, node)


_CHANNEL = re.compile(r"NCCL INFO (?:Channel|Ring) .* via (P2P|SHM|direct shared|NET/[^/\n]+)")
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_TCP = "NET/Socket"
_VERBS = (
    "Check that libibverbs and the card's provider are installed, also in a container, and that "
    "NCCL_IB_DISABLE is unset and NCCL_IB_HCA names live cards."
)
_PLUGIN = (
    "Load the aws-ofi-nccl plugin in slurm.setup: librccl-net.so must be on LD_LIBRARY_PATH, or "
    "named by NCCL_NET_PLUGIN, also in a container."
)


def transports_in(log: str) -> set[str]:
    """Return the transports that an RCCL log names, such as P2P, SHM, NET/IB and NET/Socket."""
    found = {"SHM" if way == "direct shared" else way for way in _CHANNEL.findall(log)}
    if not any(way.startswith("NET/") for way in found):  # The channels may all be local.
        found |= {f"NET/{name.strip()}" for name in _NETWORK.findall(log)}
    return found


def judge_transports(
    node: str, transports: Set[str], fabric: str | None, *, has_peers: bool
) -> Iterator[Finding]:
    """Report it if RCCL has fallen back to TCP or to host memory on a node."""
    transports = {way for way in transports if has_peers or not way.startswith("NET/")}
    if not transports:
        fix = "Run with env.NCCL_DEBUG=INFO, and look for `via` in the ranks' logs."
        yield warning("transport", "RCCL's log does not say which transport it chose", fix, node)
        return
    if _TCP in transports and fabric:
        text = f"RCCL has fallen back to TCP, although there is a {fabric} card"
        # Many plain Ethernet cards could do RoCE, on a network that cannot.
        level = warning if fabric == "roce" else broken
        yield level("transport", text, _PLUGIN if fabric == "slingshot" else _VERBS, node)
    elif _TCP in transports:
        text = "RCCL uses TCP between nodes, and no RDMA card is to be seen"
        fix = "If the site has a fast network, ask how jobs get it. Else consider diloco."
        yield warning("transport", text, fix, node)
    if "SHM" in transports:
        text = "some GPUs exchange data through host memory, and not directly"
        fix = "Unset NCCL_P2P_DISABLE, and ask for whole nodes. Without XGMI it may be normal."
        yield warning("transport", text, fix, node)
    if not transports & {_TCP, "SHM"}:
        yield ok("transport", f"RCCL uses {', '.join(sorted(transports))}", node)
