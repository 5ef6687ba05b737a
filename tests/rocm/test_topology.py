"""Reading KFD and sysfs: synthetic trees, dumps of real machines, and damaged files."""

import json
import os
import shutil
import tarfile
from collections import Counter
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_slurm.errors import InputError
from monarch_slurm.rocm.describe import as_json, as_text
from monarch_slurm.rocm.sysfs import format_cpus, parse_cpus
from monarch_slurm.rocm.topology import Device, Machine, read_kfd, read_machine
from monarch_slurm.rocm.visibility import granted_indices
from tests.rocm.trees import KFD, FakeGpu, build_tree, mi250x_node, small_node, write
from tests.support.runs import REPOSITORY

DUMPS = REPOSITORY.parent / "shared/data/rocm"
needs_dumps = pytest.mark.skipif(not DUMPS.exists(), reason="no dumps of real machines")


def unpacked(name, folder):
    with tarfile.open(DUMPS / f"kfd-{name}.tar.gz") as archive:
        wanted = (member for member in archive if "caches" not in member.name)
        archive.extractall(folder, wanted, filter="data")
    return read_kfd(folder / "topology")


def column(machine, name):
    return [getattr(gpu, name) for gpu in machine.gpus]


def weights(machine):
    return [Counter(link.weight for link in gpu.links) for gpu in machine.gpus]


def buses(machine):
    return " ".join(dict.fromkeys(pci[3:7] for pci in column(machine, "pci")))


@needs_dumps
def test_the_dump_of_two_hives(tmp_path):
    machine = unpacked("mi210-8gpu-2hives", tmp_path)
    assert {(g.gfx, g.device_id, g.compute_units, g.memory_bytes) for g in machine.gpus} == {
        ("gfx90a", 0x740F, 104, None)
    }
    assert column(machine, "hive") == [12609507387757274807] * 4 + [18091350218769748594] * 4
    assert column(machine, "numa_node") == [0] * 4 + [1] * 4
    assert buses(machine) == "0:63 0:43 0:03 0:26 0:e3 0:c3 0:83 0:a3"
    assert column(machine, "render_minor") == [*range(128, 136)]
    assert weights(machine) == [{15: 3}] * 8
    assert (machine.gpus[0].uuid, machine.numa_cpu_counts) == (
        "GPU-1901ead3a2ecd4a6",
        {0: 64, 1: 64},
    )


@needs_dumps
@pytest.mark.slow
def test_the_dumps_of_partitioned_gpus(tmp_path):
    machine = unpacked("mi300x-cpx", tmp_path / "cpx")
    assert {(g.gfx, g.compute_units, g.hive, g.memory_bytes) for g in machine.gpus} == {
        ("gfx942", 38, 15188982192727901047, None)
    }
    assert column(machine, "numa_node") == [0] * 32 + [1] * 31
    assert buses(machine) == "0:05 0:27 0:47 0:65 0:85 0:a7 0:c7 0:e5"
    assert weights(machine) == [{13: 7, 41: 55}] * 56 + [{13: 6, 41: 56}] * 7
    assert granted_indices(machine, {"ROCR_VISIBLE_DEVICES": "GPU-e3aa140f9a5f9e31"}) == []

    machine = unpacked("mi308x-partitioned", tmp_path / "mi308x")
    assert {(g.gfx, g.compute_units, g.hive, g.memory_partition) for g in machine.gpus} == {
        ("gfx942", 20, 2095653680343411291, None)
    }
    assert column(machine, "numa_node") == [0] * 16 + [1] * 16
    assert column(machine, "memory_bytes") == ([51539607552] * 3 + [51522830336]) * 8
    assert buses(machine) == "0:0a 0:80 0:a4 0:c8 1:0b 1:81 1:a5 1:c9"
    assert column(machine, "partition") == [0, 1, 2, 3] * 8
    assert weights(machine) == [{13: 3, 41: 28}] * 32
    assert machine.gpus[0].uuid == "GPU-084cafeae17e7696"


@needs_dumps
def test_the_synthetic_mi250x_node_is_the_one_that_rccl_describes(tmp_path):
    machine = read_machine(mi250x_node(tmp_path))
    by_pci = {gpu.pci: gpu for gpu in machine.gpus}
    for cpu in ElementTree.parse(DUMPS / "rccl-mi250x-8gcd.xml").iter("cpu"):
        numa_node, mask = int(cpu.get("numaid")), int(cpu.get("affinity").replace(",", ""), 16)
        assert sum(1 << number for number in machine.numa_cpus[numa_node]) == mask
        for pci in cpu.iterfind("pci[gpu]"):
            gpu = by_pci.pop(pci.get("busid"))
            assert (machine.gpus.index(gpu), gpu.numa_node) == (int(pci[0].get("dev")), numa_node)
            assert gpu.nic == f"hsn{cpu.find('pci/nic/net').get('dev')}"
            assert {
                machine.gpus[link.peer - 4].pci: link.megabytes_per_second for link in gpu.links
            } == {link.get("target"): 50000 * int(link.get("count")) for link in pci.iter("xgmi")}
    assert not by_pci


def test_what_doctor_shows(tmp_path):
    modes = {"current_compute_partition": "DPX", "current_memory_partition": "NPS1"}
    gpus = [FakeGpu(5, partition=part, files=modes) for part in (0, 1)] + [FakeGpu(3, 1, hive=0)]
    build_tree(tmp_path, gpus, [[0, 1, 4], [2, 3]], {"eth0": (1, 1000)})
    shutil.rmtree(tmp_path / KFD / "nodes/4/mem_banks")
    machine, masks = read_kfd(tmp_path / KFD), {"ROCR_VISIBLE_DEVICES": "2,0"}
    shown = json.loads(json.dumps(as_json(machine, masks)))
    keys = ("gfx", "hive", "numa_node", "memory_bytes", "pci", "granted", "torch_index", "nic")
    assert [[gpu[key] for key in keys] for gpu in shown["gpus"]] == [
        ["gfx942", 1, 0, 192 * 2**30, "0000:05:00.0", True, 1, "eth0"],
        ["gfx942", 1, 0, 192 * 2**30, "0000:05:00.0", False, None, "eth0"],
        ["gfx942", None, 1, None, "0000:03:00.0", True, 0, "eth0"],
    ]
    text = as_text(machine, masks)
    for part in ("3 GPU(s), 2 granted, 1 hive(s)", "DPX/NPS1 #1", "CPUs 0-1,4, GPUs 0-1", "masked"):
        assert part in text


def test_a_folder_without_kfd(tmp_path):
    assert read_machine(tmp_path) == Machine()
    assert as_text(Machine(), {}).startswith("0 GPU(s)")
    with pytest.raises(InputError, match="has no nodes/"):
        read_kfd(tmp_path)


def test_an_unreadable_node_is_hidden_with_the_links_to_it(tmp_path):
    nodes = small_node(tmp_path, 11) / KFD / "nodes"
    (nodes / "1/properties").unlink()
    (nodes / "3/properties").unlink()
    (nodes / "3/properties").mkdir()
    machine = read_machine(tmp_path)
    assert (column(machine, "node"), machine.hidden_nodes) == ([2, *range(4, 12)], (1, 3))
    assert [link.peer for link in machine.gpus[0].links] == [*range(4, 12)]
    assert granted_indices(machine, {"ROCR_VISIBLE_DEVICES": "8,9"}) == [8]


def test_the_nearest_card_is_a_fast_one_that_is_up_and_shares_a_switch(tmp_path):
    build_tree(tmp_path, gpus := [FakeGpu(1), FakeGpu(2)], nics={"eth0": (0, 1000)})
    for gpu, switch in zip(gpus, "ba", strict=True):
        link = tmp_path / "bus/pci/devices" / gpu.pci
        (behind := tmp_path / "devices/pci0000:00" / switch).mkdir(parents=True)
        link.symlink_to(link.rename(behind / gpu.pci))
    for number, (switch, state) in enumerate([("a", "DOWN"), ("a", "ACTIVE"), ("b", "ACTIVE")]):
        card = tmp_path / f"class/infiniband/mlx5_{number}"
        write(card / "ports/1/rate", "400 Gb/sec (4X NDR)")
        write(card / "ports/1/state", state)
        write((device := tmp_path / f"devices/pci0000:00/{switch}/{number}") / "numa_node", 0)
        (card / "device").symlink_to(device)
    assert column(read_machine(tmp_path), "nic") == ["mlx5_2", "mlx5_1"]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("1/properties", "simd_count 1216\n", ""),
        ("1/properties", "hive_id 1", "hive_id one"),
        ("1/properties", "hive_id 1", "hive_id"),
        ("1/properties", "hive_id 1", "hive_id -1"),
        ("1/properties", "hive_id 1", f"hive_id {2**64}"),
        ("1/properties", "hive_id 1", "hive_id 1\nhive_id 2"),
        ("1/properties", "90402", "99999"),
        ("1/properties", "location_id 4096", "location_id 65536"),
        ("1/io_links/0/properties", "node_from 1", "node_from 2"),
        ("1/mem_banks/0/properties", "size_in_bytes", "size"),
    ],
)
def test_a_malformed_file_is_named(tmp_path, file, old, new):
    path = small_node(tmp_path) / KFD / "nodes" / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"nodes/{file} is malformed"):
        read_machine(tmp_path)


def test_copies_as_people_make_them_mean_the_same(tmp_path):
    clean = read_machine(small_node(tmp_path))
    for path in tmp_path.rglob("properties"):
        path.write_bytes(path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    (tmp_path / KFD / "nodes/.DS_Store").touch()
    os.mkfifo(tmp_path / "bus/pci/devices/0000:10:00.0/current_memory_partition")
    assert read_machine(tmp_path) == clean


@pytest.mark.slow
def test_any_damage_gives_a_consistent_machine_or_names_a_file(tmp_path):
    files = {"current_compute_partition": "SPX"}
    gpus = [FakeGpu(1, files=files), FakeGpu(2, 1)]
    build_tree(tmp_path, gpus, [[0, 2], [1, 3]], {"hsn0": (0, 200000)}, [(0, 2), (1, 3)])
    paths = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    noise = st.binary(max_size=6) | st.text("0123456789-, \n", max_size=25).map(str.encode)

    @settings(max_examples=150)
    @given(st.sampled_from(paths), st.floats(0, 1), st.sampled_from([0, 1, 3, 999]), noise)
    def check(path, share, removed, inserted):
        at = int(share * len(clean := path.read_bytes()))
        path.write_bytes(clean[:at] + inserted + clean[at + removed :])
        try:
            machine = read_machine(tmp_path)
        except InputError as error:
            assert f"{path.name} is malformed" in str(error)
        else:
            assert not machine.hidden_nodes
            assert {gpu.numa_node for gpu in machine.gpus} <= {None, *machine.numa_cpus}
            assert as_text(machine, {}).startswith(f"{len(machine.gpus)} GPU(s)")
        finally:
            path.write_bytes(clean)

    check()


@settings(max_examples=40)
@given(st.sets(st.integers(0, 40)))
def test_lists_of_cpus_are_read_as_they_are_written(cpus):
    assert parse_cpus(format_cpus(cpus)) == tuple(sorted(cpus))


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"ROCR": "3, 1"}, [3, 1]),
        ({"ROCR": "2,3", "CUDA": "2,3", "HIP": "2,3"}, [2, 3]),
        ({"ROCR": "2,3", "CUDA": "1"}, [3]),
        ({"HIP": "2", "CUDA": "1"}, [2]),
        ({"ROCR": ""}, []),
        ({"ROCR": "0,1", "HIP": ""}, []),
        ({"CUDA": ""}, []),
        ({"ROCR": "1,1,2"}, [1]),
        ({"HIP": "1,1,2"}, [1, 2]),
        ({"ROCR": "1,4,2"}, [1]),
        ({"HIP": "1,-1,2"}, [1]),
        ({"ROCR": "GPU-0B,0,GPU-0a2"}, [2, 0, 1]),
        ({"ROCR": "3,GPU-0a,2"}, [3]),
        ({"ROCR": "GPU-XX"}, []),
    ],
)
def test_masks_stack(masks, expected):
    uuids = ["GPU-0a10000000000000", "GPU-0a20000000000000", "GPU-0b00000000000000", None]
    machine = Machine(gpus=tuple(Device(uuid=uuid) for uuid in uuids))
    environment = {f"{name}_VISIBLE_DEVICES": mask for name, mask in masks.items()}
    assert granted_indices(machine, environment) == expected
