"""Summarizes the sensors of a node's GPUs, and notices when a GPU begins to fail."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from monarch_slurm.rocm.telemetry import (
    XGMI_BLOCK,
    ErrorCount,
    Gauges,
    Smi,
    read_error_counts,
    read_gauges,
)


@dataclass(frozen=True, kw_only=True)
class NodeReading(Gauges):
    """The sensors of the GPUs that the job has on one node. None stands for unknown.

    Percentages are means, the temperature is the highest, and the rest are sums. The partitions of
    one package count once.
    """

    correctable_errors: int | None = None
    uncorrectable_errors: int | None = None
    """XGMI errors are left out. All counts are the driver's, and may predate the job."""
    xgmi_errors: int | None = None
    """Only uncorrectable ones are counted."""
    degraded: str | None = None
    """Describes the first rise of an uncorrectable count. Once set, it stays."""


class Sensors:
    """Reads the GPUs at the PCI `addresses`, and compares each reading with the one before."""

    def __init__(self, sysfs: Path, addresses: Iterable[str], smi: Smi | None = None) -> None:
        self._devices = {pci: sysfs / "bus/pci/devices" / pci for pci in addresses}
        self._smi = smi
        self._uncorrectable: dict[tuple[str, str], int] = {}
        self._degraded: str | None = None

    def read(self) -> NodeReading:
        gauges = [self._gauges(pci) for pci in self._devices]
        counts = [pair for pci in self._devices for pair in self._error_counts(pci).items()]
        return NodeReading(
            utilization=_of_known(fmean, (gpu.utilization for gpu in gauges)),
            memory_activity=_of_known(fmean, (gpu.memory_activity for gpu in gauges)),
            memory_used_bytes=_of_known(sum, (gpu.memory_used_bytes for gpu in gauges)),
            memory_total_bytes=_of_known(sum, (gpu.memory_total_bytes for gpu in gauges)),
            power_watts=_of_known(sum, (gpu.power_watts for gpu in gauges)),
            temperature_celsius=_of_known(max, (gpu.temperature_celsius for gpu in gauges)),
            correctable_errors=_of_known(sum, (count.correctable for _, count in counts)),
            uncorrectable_errors=_of_known(
                sum, (count.uncorrectable for block, count in counts if block != XGMI_BLOCK)
            ),
            xgmi_errors=_of_known(
                sum, (count.uncorrectable for block, count in counts if block == XGMI_BLOCK)
            ),
            degraded=self._degraded,
        )

    def _gauges(self, pci: str) -> Gauges:
        from_files = read_gauges(self._devices[pci])
        if not self._smi:
            return from_files
        known = {k: v for k, v in vars(self._smi.gauges(pci)).items() if v is not None}
        if from_files.memory_total_bytes:  # amdsmi may give only a partition's memory
            known = {k: v for k, v in known.items() if not k.endswith("_bytes")}
        return replace(from_files, **known)

    def _error_counts(self, pci: str) -> dict[str, ErrorCount]:
        # amdsmi gets its counts from these same files, so it is asked only if we find none.
        counts = read_error_counts(self._devices[pci])
        if self._smi and not counts:
            counts = self._smi.error_counts(pci)
        for block, count in counts.items():
            if count.uncorrectable is not None:
                self._compare(pci, block, count.uncorrectable)
        return counts

    def _compare(self, pci: str, block: str, count: int) -> None:
        """Compares counts one by one: a sum would dip and rise when one is briefly unreadable."""
        before = self._uncorrectable.get((pci, block), count)
        self._uncorrectable[pci, block] = count
        if count > before and not self._degraded:
            errors = "XGMI errors" if block == XGMI_BLOCK else f"ECC errors ({block})"
            self._degraded = f"uncorrectable {errors} of GPU {pci} rose from {before} to {count}"


def _of_known(combine: Callable[[list[Any]], Any], values: Iterable[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return combine(known) if known else None
