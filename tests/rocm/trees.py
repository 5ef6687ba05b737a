"""Builds synthetic sysfs trees. Each function returns the root, which stands for /sys."""

from dataclasses import dataclass, field
from pathlib import Path

KFD = "class/kfd/kfd/topology"


@dataclass
class FakeGpu:
    bus: int
    numa_node: int = 0
    hive: int = 1
    gfx_version: int = 90402
    device_id: int = 0x74A1
    compute_units: int = 304
    memory_bytes: int = 192 * 2**30
    partition: int = 0
    links: dict[int, tuple[int, int]] | None = None
    """Weight and MB/s by the peer's index. None joins it to all of its hive."""
    files: dict[str, object] = field(default_factory=dict)
    """In its PCI folder, such as `ras/umc_err_count`."""

    @property
    def pci(self):
        return f"0000:{self.bus:02x}:00.0"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{content}\n")


def write_properties(folder, **values):
    write(folder / "properties", "\n".join(f"{key} {value}" for key, value in values.items()))


def pci_folder(root, gpu):
    return Path(root) / "bus/pci/devices" / gpu.pci


def build_tree(root, gpus, numa_cpus=None, nics=None, cores=()):
    """`numa_cpus` has each NUMA node's CPUs, and `nics` each card's NUMA node and Mb/s."""
    root, numa_cpus = Path(root), numa_cpus or [[0, 1]]
    for number, cpus in enumerate(numa_cpus):
        write(root / f"devices/system/node/node{number}/cpulist", ",".join(map(str, cpus)))
        write_properties(root / KFD / f"nodes/{number}", cpu_cores_count=len(cpus), simd_count=0)
    for core in cores:
        for cpu in core:
            siblings = root / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            write(siblings, ",".join(map(str, core)))
    for index, gpu in enumerate(gpus):
        _write_gpu(root, gpus, index, first_node=len(numa_cpus))
        for name, content in {"numa_node": gpu.numa_node, **gpu.files}.items():
            write(pci_folder(root, gpu) / name, content)
    for name, (numa_node, megabits) in (nics or {}).items():
        files = {"device/numa_node": numa_node, "speed": megabits, "operstate": "up"}
        for file, content in files.items():
            write(root / "class/net" / name / file, content)
    return root


def _write_gpu(root, gpus, index, first_node):
    gpu, node = gpus[index], first_node + index
    folder = root / KFD / f"nodes/{node}"
    write_properties(
        folder,
        cpu_cores_count=0,
        simd_count=4 * gpu.compute_units,
        simd_per_cu=4,
        gfx_target_version=gpu.gfx_version,
        vendor_id=0x1002,
        device_id=gpu.device_id,
        location_id=gpu.bus << 8 | gpu.partition,
        domain=0,
        drm_render_minor=128 + index,
        hive_id=gpu.hive,
        unique_id=gpu.bus << 56 | 0xABC,
    )
    write_properties(folder / "mem_banks/0", heap_type=1, size_in_bytes=gpu.memory_bytes)
    peers = gpu.links
    if peers is None:
        peers = {
            at: (13, 819200) if other.bus == gpu.bus else (15, 64000)
            for at, other in enumerate(gpus)
            if at != index and gpu.hive and other.hive == gpu.hive
        }
    links = [(2, gpu.numa_node, 20, 64000)]
    links += [(11, first_node + peer, *link) for peer, link in peers.items()]
    for number, (kind, to, weight, speed) in enumerate(links):
        write_properties(
            folder / f"io_links/{number}",
            type=kind,
            node_from=node,
            node_to=to,
            weight=weight,
            max_bandwidth=speed,
        )


def small_node(root, count=2, files=None):
    """MI300X in one hive, at 0000:10:00.0, 0000:11:00.0 and so on, beside CPUs 0 and 1."""
    return build_tree(root, [FakeGpu(0x10 + at, files=dict(files or {})) for at in range(count)])


def mi250x_node(root):
    """Four packages of two dies, 64 cores of two threads and four cards, as at LUMI."""
    lanes = {(0, 1): 4, (2, 3): 4, (4, 5): 4, (6, 7): 4, (0, 6): 2, (2, 4): 2}
    lanes |= dict.fromkeys([(0, 2), (1, 3), (1, 5), (3, 7), (4, 6), (5, 7)], 1)
    gpus = [
        FakeGpu(
            bus,
            numa_node=(3, 1, 0, 2)[index // 2],
            gfx_version=90010,
            device_id=0x7408,
            compute_units=110,
            memory_bytes=64 * 2**30,
            links={
                sum(ends) - index: (15, 50000 * n) for ends, n in lanes.items() if index in ends
            },
        )
        for index, bus in enumerate([0xC1, 0xC6, 0xC9, 0xCE, 0xD1, 0xD6, 0xD9, 0xDE])
    ]
    cores = [(core, core + 64) for core in range(64)]
    numa_cpus = [sorted(sum(cores[16 * node : 16 * node + 16], ())) for node in range(4)]
    nics = {f"hsn{at}": (node, 200000) for at, node in enumerate((3, 1, 0, 2))}
    return build_tree(root, gpus, numa_cpus, nics | {"nmn0": (3, 1000)}, cores)
