"""Formats a machine's topology for `doctor --topology`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from monarch_slurm.rocm.specs import PRODUCTS
from monarch_slurm.rocm.sysfs import format_cpus
from monarch_slurm.rocm.topology import Device, Machine
from monarch_slurm.rocm.visibility import granted_indices

_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_UNKNOWN = "unknown"
_NO_GPUS = "No AMD GPU is to be seen. On a cluster, run this under srun, in a job that has some."


def as_json(machine: Machine, environment: Mapping[str, str]) -> dict[str, Any]:
    """Describes every readable GPU, whether or not the masks hide it. None stands for unknown."""
    visible = granted_indices(machine, environment)
    index_of = {gpu.node: index for index, gpu in enumerate(machine.gpus)}
    return {
        "gpus": [
            {
                "index": index,
                "granted": index in visible,
                "torch_index": visible.index(index) if index in visible else None,
                "product": PRODUCTS.get(gpu.device_id or 0),
                **asdict(gpu),
                "links": [asdict(link) | {"peer": index_of[link.peer]} for link in gpu.links],
            }
            for index, gpu in enumerate(machine.gpus)
        ],
        "hives": [{"id": hive, "gpus": _having(machine, hive=hive)} for hive in _hives(machine)],
        "numa_nodes": [
            {
                "id": number,
                "cpus": format_cpus(cpus) or None,
                "cpu_count": len(cpus) or machine.numa_cpu_counts.get(number),
                "gpus": _having(machine, numa_node=number),
            }
            for number, cpus in sorted(machine.numa_cpus.items())
        ],
        "hidden_nodes": list(machine.hidden_nodes),
        "masks": {name: environment[name] for name in _MASKS if name in environment},
    }


def as_text(machine: Machine, environment: Mapping[str, str]) -> str:
    """Describes the machine in a table of GPUs, with lines on hives, NUMA nodes and masks."""
    facts, hives = as_json(machine, environment), _hives(machine)
    lines = [
        f"{len(machine.gpus)} GPU(s), {sum(gpu['granted'] for gpu in facts['gpus'])} granted, "
        f"{len(hives)} hive(s), {len(facts['numa_nodes'])} NUMA node(s)"
    ]
    rows = [
        {
            "GPU": entry["index"],
            "torch": entry["torch_index"] if entry["granted"] else "masked",
            "product": entry["product"],
            "gfx": gpu.gfx,
            "CUs": gpu.compute_units,
            "memory": gpu.memory_bytes and f"{gpu.memory_bytes / 2**30:.1f} GiB",
            "PCI": gpu.pci,
            "partition": _partition(gpu, machine),
            "NUMA": gpu.numa_node,
            "hive": "none" if gpu.hive is None else hives.index(gpu.hive),
            "NIC": gpu.nic,
            "XGMI links": _links(gpu),
        }
        for gpu, entry in zip(machine.gpus, facts["gpus"], strict=True)
    ]
    lines += _table(rows) if rows else [_NO_GPUS]
    for number, hive in enumerate(facts["hives"]):
        lines.append(f"Hive {number} ({hive['id']}): GPUs {format_cpus(hive['gpus'])}")
    for node in facts["numa_nodes"]:
        cpus, gpus = node["cpus"] or _UNKNOWN, format_cpus(node["gpus"]) or "none"
        lines.append(f"NUMA node {node['id']}: CPUs {cpus}, GPUs {gpus}")
    if machine.hidden_nodes:
        lines.append(f"Hidden from this process: KFD nodes {format_cpus(machine.hidden_nodes)}")
    return "\n".join(lines + [f"{name}={value!r}" for name, value in facts["masks"].items()])


def _hives(machine: Machine) -> list[int]:
    return list(dict.fromkeys(gpu.hive for gpu in machine.gpus if gpu.hive is not None))


def _having(machine: Machine, **wanted: int) -> list[int]:
    return [at for at, gpu in enumerate(machine.gpus) if wanted.items() <= vars(gpu).items()]


def _partition(gpu: Device, machine: Machine) -> str | None:
    modes = "/".join(filter(None, (gpu.compute_partition, gpu.memory_partition)))
    is_part = any(other.partition for other in machine.gpus if other.pci == gpu.pci)
    return f"{modes} #{gpu.partition}".strip() if is_part else modes or None


def _links(gpu: Device) -> str:
    speeds = Counter(link.megabytes_per_second or 0 for link in gpu.links)
    kinds = [
        f"{count} at {speed / 1000:g} GB/s" if speed else f"{count} of unknown speed"
        for speed, count in sorted(speeds.items(), reverse=True)
    ]
    return ", ".join(kinds) or "none"


def _table(rows: list[dict[str, Any]]) -> list[str]:
    cells = [[*rows[0]], *([_UNKNOWN if v is None else str(v) for v in r.values()] for r in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
