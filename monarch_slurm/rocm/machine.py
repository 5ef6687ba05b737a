"""A node's hardware, as the kernel describes it. None stands for unknown."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU as the runtime counts them: a package, a die or a partition."""

    gfx: str | None = None
    hive: int | None = None
    numa_node: int | None = None
    memory_bytes: int | None = None
    pci: str | None = None
    """Of the real device, as in /sys/bus/pci/devices. Partitions of one package share it."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    gpus: tuple[Device, ...] = ()
    """Those that this process may use, in ROCr's order."""
    numa_cpus: dict[int, tuple[int, ...]] = field(default_factory=dict)
