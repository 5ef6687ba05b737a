"""One GPU's sensors and error counts, from AMD's optional `amdsmi` package.

It talks to the driver and does not start the GPU runtime. Its functions, keys and marks for
"unknown" differ between releases, so whatever fails or looks wrong is None.
"""

import importlib
from typing import Any

from monarch_slurm.rocm.telemetry import XGMI_BLOCK, ErrorCount, Gauges, percentage

_BLOCKS = ("umc", "gfx", "sdma", "mmhub", "pcie_bif", "hdp", XGMI_BLOCK)
_ALL_ONES = (0xFFFF, 0xFFFFFFFF, 0xFFFFFFFFFFFFFFFF)


class Smi:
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
            utilization=percentage(_figure(activity, "gfx_activity")),
            memory_activity=percentage(_figure(activity, "umc_activity")),
            memory_used_bytes=used and used * 2**20,
            memory_total_bytes=total and total * 2**20,
            power_watts=next(filter(None, powers), None),
            temperature_celsius=max(filter(None, temperatures), default=None),
        )

    def error_counts(self, pci: str) -> dict[str, ErrorCount]:
        """By block: the library's total leaves out unreadable ones, so it can dip and rise."""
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
