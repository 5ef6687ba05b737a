"""Sums up the sensors of a node's GPUs, and notices when one begins to fail."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from monarch_slurm.node.placement import visible_gpus
from monarch_slurm.recipe import Recipe
from monarch_slurm.rocm.telemetry import (
    XGMI_BLOCK,
    ErrorCount,
    Gauges,
    Smi,
    open_smi,
    read_error_counts,
    read_gauges,
)


@dataclass(frozen=True, kw_only=True)
class NodeReading(Gauges):
    """Of the GPUs granted on one node. Partitions of a package count once. None is unknown.

    Percentages are means, the temperature is the highest, and the rest are sums.
    """

    correctable_errors: int | None = None
    uncorrectable_errors: int | None = None
    """Without those of XGMI. Like all counts it is the driver's, and may predate the job."""
    xgmi_errors: int | None = None
    """The uncorrectable ones."""
    ailing: str | None = None
    """The first rise of an uncorrectable count, in words. Once set, it stays."""


class Sensors:
    def __init__(self, sysfs: Path, addresses: Iterable[str], smi: Smi | None = None) -> None:
        self._devices = {pci: sysfs / "bus/pci/devices" / pci for pci in addresses}
        self._smi = smi
        self._uncorrectable: dict[tuple[str, str], int] = {}
        self._ailing: str | None = None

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
            ailing=self._ailing,
        )

    def _gauges(self, pci: str) -> Gauges:
        from_files = read_gauges(self._devices[pci])
        if not self._smi:
            return from_files
        known = {k: v for k, v in vars(self._smi.gauges(pci)).items() if v is not None}
        if (
            from_files.memory_total_bytes
        ):  # the whole package's, where amdsmi may give a partition's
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
        """Each count stands alone, as a sum would dip and rise when one is briefly unreadable."""
        before = self._uncorrectable.get((pci, block), count)
        self._uncorrectable[pci, block] = count
        if count > before and not self._ailing:
            errors = "XGMI errors" if block == XGMI_BLOCK else f"ECC errors ({block})"
            self._ailing = f"uncorrectable {errors} of GPU {pci} rose from {before} to {count}"


_reading = threading.Lock()
_sensors: dict[str, Sensors | None] = {}
_latest: dict[str, NodeReading] = {}


def read_sensors(recipe: Recipe) -> NodeReading | None:
    """Runs in a node's agent. None if the node has no GPUs. It never raises."""
    sysfs = recipe.cluster.sysfs
    # A read can block while a GPU resets. Later calls must not pile up behind it.
    if _reading.acquire(blocking=False):
        try:
            if sysfs not in _sensors:
                _sensors[sysfs] = _find_sensors(recipe)
            if sensors := _sensors[sysfs]:
                _latest[sysfs] = sensors.read()
        except Exception:  # a driver's odd file must cost a reading, and never the agent
            return None
        finally:
            _reading.release()
    return _latest.get(sysfs)


def _find_sensors(recipe: Recipe) -> Sensors | None:
    addresses = [device.pci for device in visible_gpus(recipe) if device.pci]
    if not addresses:
        return None
    sysfs = Path(recipe.cluster.sysfs)
    # amdsmi knows only this machine's own /sys.
    return Sensors(sysfs, addresses, open_smi() if sysfs == Path("/sys") else None)


def _of_known(combine: Callable[[list[Any]], Any], values: Iterable[float | None]) -> Any:
    known = [value for value in values if value is not None]
    return combine(known) if known else None
