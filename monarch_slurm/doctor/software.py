"""Judges whether torch, ROCm, the driver and the GPUs suit each other, and agree across nodes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from monarch_slurm.doctor.findings import EXCLUDE, Finding, broken, ok, warning
from monarch_slurm.doctor.survey import GpuFacts, HostFacts
from monarch_slurm.node.versions import INSTALL_ROCM_TORCH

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
            text = (
                f"its {part} is {version or 'absent'}, and {count} node(s) have {usual or 'none'}"
            )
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

    AMD tests a driver with the two releases on either side of it, and since 6.4 with a year's.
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
    at_least = "at least " if is_later else ""
    release = ".".join(map(str, partner))
    yield warning(
        "driver",
        f"torch is built for ROCm {rocm}, {at_least}{distance} releases from the driver "
        f"(amdgpu {driver}, of ROCm {release})",
        f"If the GPUs fault or hang, use a torch built for a ROCm nearer to {release}.",
        node,
    )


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
        # A generic target covers a family, so there the multiply decides.
        is_open = not built or any(name.endswith("-generic") for name in built)
        yield (warning if is_open else broken)("gfx", text, fix, node)
