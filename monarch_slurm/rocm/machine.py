"""A node's hardware, as the kernel describes it. None stands for unknown."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Link:
    """A direct Infinity Fabric (XGMI) link to another GPU."""

    peer: int
    """Its KFD node."""
    weight: int | None = None
    """Lower is nearer: 13 inside a package, 15 between two."""
    megabytes_per_second: int | None = None


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU as the runtime counts them: a package, a die or a partition."""

    gfx: str | None = None
    hive: int | None = None
    numa_node: int | None = None
    memory_bytes: int | None = None
    pci: str | None = None
    """Of the real device, as in /sys/bus/pci/devices. Partitions of one package share it."""
    partition: int = 0
    """Its number among those that share `pci`."""
    node: int | None = None
    """Its folder in KFD's tree."""
    device_id: int | None = None
    compute_units: int | None = None
    uuid: str | None = None
    render_minor: int | None = None
    compute_partition: str | None = None
    memory_partition: str | None = None
    nic: str | None = None
    """The nearest of the node's fastest network cards."""
    links: tuple[Link, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Machine:
    gpus: tuple[Device, ...] = ()
    """Those that this process may use, in ROCr's order."""
    numa_cpus: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """Empty for a NUMA node whose CPUs are not known."""
    numa_cpu_counts: dict[int, int] = field(default_factory=dict)
    """As KFD has them."""
    cores: tuple[tuple[int, ...], ...] = ()
    """The CPUs (hardware threads) of each physical core."""
    hidden_nodes: tuple[int, ...] = ()
    """KFD nodes that cannot be read, as when a cgroup keeps a GPU from the job."""
