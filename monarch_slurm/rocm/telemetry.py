"""Reads one GPU's sensors and error counts, from amdgpu's files or from AMD's `amdsmi` package.

None stands for unknown: any file may be absent, or fail while the GPU resets. `xgmi_error` is never
read, because reading clears it, which would hide errors from the site's own monitoring.
"""

import importlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monarch_slurm.rocm.sysfs import entries

XGMI_BLOCK = "xgmi_wafl"

_COUNT_FILE = re.compile(r"(\w+)_err_count|aca_(\w+)")
_BLOCKS = ("umc", "gfx", "sdma", "mmhub", "pcie_bif", "hdp", XGMI_BLOCK)
_ALL_ONES = (0xFFFF, 0xFFFFFFFF, 0xFFFFFFFFFFFFFFFF)
_NUMBER = re.compile(r"[0-9]{1,20}")


@dataclass(frozen=True, kw_only=True)
class Gauges:
    """The present load, memory use, power and temperature of a GPU."""

    utilization: float | None = None
    memory_activity: float | None = None
    """The percentage of the memory's bandwidth that is in use."""
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None


@dataclass(frozen=True)
class ErrorCount:
    """The errors that one block of a GPU has had."""

    uncorrectable: int | None
    correctable: int | None


def read_gauges(device: Path) -> Gauges:
    """Reads the sensors of the GPU whose folder in /sys/bus/pci/devices is `device`."""
    monitors = entries(device / "hwmon")
    # MI200 reports its average power, and MI300 its current power.
    powers = (_number(m / name) for m in monitors for name in ("power1_input", "power1_average"))
    microwatts = next(filter(None, powers), None)
    temperatures = [
        millidegrees / 1e3
        for monitor in monitors
        for path in entries(monitor)
        if re.fullmatch(r"temp\d+_input", path.name) and (millidegrees := _number(path)) is not None
    ]
    return Gauges(
        utilization=_percentage(_number(device / "gpu_busy_percent")),
        memory_activity=_percentage(_number(device / "mem_busy_percent")),
        memory_used_bytes=_number(device / "mem_info_vram_used"),
        memory_total_bytes=_number(device / "mem_info_vram_total"),
        power_watts=microwatts and microwatts / 1e6,
        temperature_celsius=max(temperatures, default=None),
    )


def read_error_counts(device: Path) -> dict[str, ErrorCount]:
    """Returns the counts by block, such as `umc` for the memory, if the driver keeps any."""
    counts = {}
    for path in entries(device / "ras"):
        if match := _COUNT_FILE.fullmatch(path.name):
            count = _parse_error_count(_text(path))
            block = match[1] or match[2]
            if block not in counts or count.uncorrectable is not None:
                counts[block] = count
    return counts


def _parse_error_count(text: str) -> ErrorCount:
    """Parses lines such as `ue: 0`. During a reset the file says `Query currently inaccessible`."""
    pairs = (line.partition(":") for line in text.splitlines())
    values = {key.strip(): _parse_number(value) for key, _, value in pairs}
    return ErrorCount(values.get("ue"), values.get("ce"))


def _percentage(value: float | None) -> float | None:
    """Drops a value outside 0 to 100, since firmware sets all bits of a figure that it lacks."""
    return value if value is not None and 0 <= value <= 100 else None


def _parse_number(text: str) -> int | None:
    return int(text) if _NUMBER.fullmatch(text.strip(" \t\r\n")) else None


def _number(path: Path) -> int | None:
    return _parse_number(_text(path))


def _text(path: Path) -> str:
    try:
        with open(path, encoding="ascii", errors="replace") as file:
            return file.read(4096)  # sysfs gives one page
    except OSError:
        return ""


class Smi:
    """Asks `amdsmi`, which talks to the driver and does not start the GPU runtime.

    Its functions, keys and marks for "unknown" differ between releases, so what fails gives None.
    """

    def __init__(self, library: Any) -> None:
        self._library = library

    def gauges(self, pci: str) -> Gauges:
        handle = self._call("get_processor_handle_from_bdf", pci)
        activity = self._call("get_gpu_activity", handle)
        memory = self._call("get_gpu_vram_usage", handle)
        power = self._call("get_power_info", handle)
        powers = (_figure(power, f"{kind}socket_power") for kind in ("", "current_", "average_"))
        current = self._member("AmdSmiTemperatureMetric", "CURRENT")
        sensors = (self._member("AmdSmiTemperatureType", n) for n in ("EDGE", "HOTSPOT", "VRAM"))
        temperatures = (_known(self._call("get_temp_metric", handle, s, current)) for s in sensors)
        used, total = _figure(memory, "vram_used"), _figure(memory, "vram_total")
        return Gauges(
            utilization=_percentage(_figure(activity, "gfx_activity")),
            memory_activity=_percentage(_figure(activity, "umc_activity")),
            memory_used_bytes=used and used * 2**20,
            memory_total_bytes=total and total * 2**20,
            power_watts=next(filter(None, powers), None),
            temperature_celsius=max(filter(None, temperatures), default=None),
        )

    def error_counts(self, pci: str) -> dict[str, ErrorCount]:
        """Reads each block's counts. The library's total skips unreadable blocks, so it can dip."""
        handle = self._call("get_processor_handle_from_bdf", pci)
        counts = {}
        for block in _BLOCKS:
            member = self._member("AmdSmiGpuBlock", block.upper())
            count = self._call("get_gpu_ecc_count", handle, member)
            counts[block] = ErrorCount(
                _figure(count, "uncorrectable_count"), _figure(count, "correctable_count")
            )
        return counts

    def _member(self, enumeration: str, name: str) -> Any:
        return getattr(getattr(self._library, enumeration, None), name, None)

    def _call(self, name: str, *args: Any) -> Any:
        try:
            return getattr(self._library, f"amdsmi_{name}")(*args)
        except Exception:
            return None


def open_smi() -> Smi | None:
    """Returns None if the optional `amdsmi` package is absent, or does not start."""
    try:
        library = importlib.import_module("amdsmi")
        library.amdsmi_init()
    except Exception:  # without its shared library, the import raises KeyError
        return None
    return Smi(library)


def _figure(answer: Any, key: str) -> int | None:
    return _known(answer.get(key)) if isinstance(answer, dict) else None


def _known(value: Any) -> int | None:
    return value if isinstance(value, int) and value >= 0 and value not in _ALL_ONES else None
