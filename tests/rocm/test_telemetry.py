"""The trees and amdsmi's answers are synthetic, but for the Vega's files."""

import functools
import sys
import tarfile
import threading
from enum import IntEnum
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_slurm.node import sensors
from monarch_slurm.node.sensors import NodeReading, Sensors
from monarch_slurm.node.service import NodeService
from monarch_slurm.recipe.schema import ClusterSection, Recipe
from monarch_slurm.rocm.telemetry import (
    ErrorCount,
    Gauges,
    Smi,
    open_smi,
    read_error_counts,
    read_gauges,
)
from tests.rocm.trees import KFD, FakeGpu, build_tree, pci_folder, small_node, write
from tests.support.runs import REPOSITORY

VEGA = REPOSITORY.parent / "shared/data/rocm/sysfs-amdgpu-vega10.tar.gz"
FILES = {
    "gpu_busy_percent": 90,
    "mem_busy_percent": 40,
    "mem_info_vram_used": 100,
    "mem_info_vram_total": 400,
    "hwmon/hwmon3/power1_input": 500_000_000,
    "hwmon/hwmon3/temp2_input": 70_500,
    "hwmon/hwmon3/temp2_crit": 100_000,
    "hwmon/hwmon3/temp3_input": 60_000,
    "ras/umc_err_count": "ue: 2\nce: 5\nde: 0",
    "ras/gfx_err_count": "ue: 0\nce: 1",
    "ras/xgmi_wafl_err_count": "ue: 1\nce: 0",
}
SECOND = FakeGpu(0x11)


@pytest.fixture(autouse=True)
def no_masks(monkeypatch):
    for name in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)


@functools.cache
def agents_service(root):
    return NodeService(Recipe(cluster=ClusterSection(sysfs=str(root))), {})


def read(root):
    return agents_service(root).read_sensors()


def test_a_reading_sums_up_the_granted_packages(tmp_path, monkeypatch):
    other = FILES | {"gpu_busy_percent": 30, "hwmon/hwmon3/temp3_input": 81_000}
    del other["hwmon/hwmon3/power1_input"], other["mem_busy_percent"]
    gpus = [FakeGpu(0x10, partition=n, files=FILES) for n in range(3)]
    build_tree(tmp_path, [*gpus, FakeGpu(0x11, files=other), FakeGpu(0x12, files=FILES)])
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0,1,2,3")
    assert read(tmp_path) == NodeReading(
        utilization=60,
        memory_activity=40,
        memory_used_bytes=200,
        memory_total_bytes=800,
        power_watts=500,
        temperature_celsius=81,
        correctable_errors=12,
        uncorrectable_errors=4,
        xgmi_errors=2,
    )


def test_what_is_missing_is_unknown(tmp_path):
    assert read(small_node(tmp_path / "bare")) == NodeReading()
    assert read(tmp_path / "no gpus") is None
    write(small_node(tmp_path / "malformed") / KFD / "nodes/1/properties", "simd_count many")
    assert read(tmp_path / "malformed") is None


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("umc_err_count", "ECC errors (umc)"),
        ("aca_sdma", "ECC errors (sdma)"),
        ("xgmi_wafl_err_count", "XGMI errors"),
    ],
)
def test_only_a_rise_of_an_uncorrectable_count_makes_a_node_ailing(tmp_path, file, words):
    path = pci_folder(small_node(tmp_path, files=FILES), SECOND) / "ras" / file
    unreadable = "Query currently inaccessible"
    for text in (unreadable, "ue: 7\nce: 0", "", "ue: 7\nce: 99", unreadable, "ue: 0\nce: 0"):
        write(path, text)
        assert read(tmp_path).degraded is None, text
    for text in ("ue: 1\nce: 0", "ue: 0\nce: 0", "ue: 5\nce: 0"):
        write(path, text)
        assert (
            read(tmp_path).degraded == f"uncorrectable {words} of GPU {SECOND.pci} rose from 0 to 1"
        )


def test_the_file_that_reading_clears_is_not_opened(tmp_path, monkeypatch):
    small_node(tmp_path, files=FILES | {"xgmi_error": 1})
    opened = []

    def noting_open(path, *args, **options):
        opened.append(path.name)
        return open(path, *args, **options)

    monkeypatch.setattr("monarch_slurm.rocm.telemetry.open", noting_open, raising=False)
    read(tmp_path)
    assert "umc_err_count" in opened and "xgmi_error" not in opened


def test_a_blocked_read_does_not_hold_up_the_next(tmp_path, monkeypatch):
    first = read(small_node(tmp_path, files=FILES))
    is_blocked, is_free = threading.Event(), threading.Event()
    monkeypatch.setattr(
        sensors, "read_gauges", lambda _: is_blocked.set() or (is_free.wait(5) and Gauges())
    )
    (blocked := threading.Thread(target=read, args=[tmp_path])).start()
    assert is_blocked.wait(5) and read(tmp_path) == first
    is_free.set()
    blocked.join()


@settings(max_examples=60)
@given(
    st.sampled_from(sorted(FILES)),
    st.binary(max_size=30)
    | st.lists(st.sampled_from(["ue", "ce", ":", " ", "\n", "-", "7", "²", "9" * 5000]))
    .map("".join)
    .map(str.encode),
)
def test_any_content_gives_sane_figures_or_none(tmp_path_factory, name, content):
    device = tmp_path_factory.mktemp("gpu")
    write(device / name, "")
    (device / name).write_bytes(content)
    gauges = read_gauges(device)
    counts = [
        value for count in read_error_counts(device).values() for value in vars(count).values()
    ]
    assert all(value is None or 0 <= value < 1e20 for value in [*vars(gauges).values(), *counts])
    assert max(gauges.utilization or 0, gauges.memory_activity or 0) <= 100


def test_a_count_saved_by_an_editor_means_the_same(tmp_path):
    write(tmp_path / "ras/umc_err_count", "ue: 3\r\n\r\nce: 4\r")
    assert read_error_counts(tmp_path) == {"umc": ErrorCount(3, 4)}


@pytest.mark.skipif(not VEGA.exists(), reason="needs the dump of a Radeon Vega")
def test_a_real_vega(tmp_path):
    with tarfile.open(VEGA) as archive:
        for member in archive:
            if member.isfile():
                write(tmp_path / member.name, archive.extractfile(member).read().decode().strip())
    assert read_gauges(tmp_path / "card0/device") == Gauges(
        utilization=4, memory_used_bytes=1490378752, memory_total_bytes=8573157376
    )
    assert read_error_counts(tmp_path / "card0/device") == {}


def test_amdsmi_comes_first_and_files_fill_its_gaps(tmp_path):
    errors = {"UMC": 0}
    library = SimpleNamespace(
        AmdSmiTemperatureType=IntEnum("Sensor", "EDGE HOTSPOT VRAM"),
        AmdSmiTemperatureMetric=IntEnum("Metric", "CURRENT"),
        AmdSmiGpuBlock=IntEnum("Block", "UMC GFX XGMI_WAFL"),
        amdsmi_get_processor_handle_from_bdf=lambda pci: pci,
        amdsmi_get_gpu_activity=lambda _: {"gfx_activity": 97, "umc_activity": "N/A"},
        amdsmi_get_gpu_vram_usage=lambda _: {"vram_total": 4, "vram_used": 1},
        amdsmi_get_power_info=lambda _: {
            "socket_power": 0xFFFFFFFF,
            "current_socket_power": 650,
            "average_socket_power": "N/A",
        },
        amdsmi_get_temp_metric=lambda _, sensor, metric: {"HOTSPOT": 77, "VRAM": 60}[sensor.name],
        amdsmi_get_gpu_ecc_count=lambda _, block: {
            "correctable_count": 3,
            "uncorrectable_count": errors[block.name],
        },
    )
    write(pci_folder(tmp_path, SECOND) / "mem_busy_percent", 12)
    write(pci_folder(tmp_path, SECOND) / "gpu_busy_percent", 1)
    node = Sensors(tmp_path, [SECOND.pci], Smi(library))
    assert node.read() == NodeReading(
        utilization=97,
        memory_activity=12,
        memory_used_bytes=2**20,
        memory_total_bytes=4 * 2**20,
        power_watts=650,
        temperature_celsius=77,
        correctable_errors=3,
        uncorrectable_errors=0,
    )
    errors["UMC"] = 1
    assert SECOND.pci in node.read().degraded


def test_an_amdsmi_that_cannot_start_is_done_without(monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", SimpleNamespace(amdsmi_init=lambda: 1 / 0))
    assert open_smi() is None
