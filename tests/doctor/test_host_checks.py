from dataclasses import replace

import pytest

from monarch_slurm.doctor import host_checks
from monarch_slurm.doctor.host_checks import GpuFacts, find_fabric, judge_transports, transports_in
from monarch_slurm.node.versions import TorchBuild
from tests.doctor.synthetic import HOST, MI300X, faults

GIB = 2**30


def test_the_node_whose_versions_differ_is_named():
    usual = {"torch": "2.13.0", "kernel": "6.8", "rccl": None}
    versions = {"a": usual | {"torch": "2.12.0"}, "b": usual, "c": usual | {"kernel": "5.15"}}
    assert faults(host_checks.judge_versions(versions)) == [
        ("broken", "versions", "a"),
        ("warning", "versions", "c"),
    ]
    assert faults(host_checks.judge_versions({"a": usual, "b": usual})) == []


@pytest.mark.parametrize(
    ("rocm", "driver", "warns"),
    [
        ("6.2.4", "6.3.6", False),
        ("6.3.0", "6.3.6", True),
        ("7.2.0", "6.12.12", False),
        ("7.2.0", "6.8.5", True),
        ("7.14.0", "6.8.5", True),
        ("10.0.0", "6.10.5", True),
        ("7.15.0", "6.16.6", False),
        ("7.2.0", "in-kernel", False),
        ("7.2.0", None, False),
    ],
)
def test_a_driver_far_from_the_build_is_a_warning(rocm, driver, warns):
    assert (
        faults(host_checks.judge_driver("a", rocm, driver)) == [("warning", "driver", "a")] * warns
    )


def test_the_wrong_build_and_a_closed_kfd_are_broken():
    def judged(**changes):
        return faults(host_checks.judge_access(replace(HOST, **changes)))

    assert judged() == []
    assert judged(kfd_problem="it has no /dev/kfd") == [("broken", "gpus", "a")]
    assert judged(build=TorchBuild("2.13.0+cpu")) == [("broken", "torch")]
    assert judged(build=TorchBuild("2.13.0", cuda="13.0")) == [("broken", "torch")]
    assert judged(build=TorchBuild("2.13.0", cuda="13.0"), kfd_problem="it has none") == []


def test_missing_gpus_and_missing_kernels_are_named():
    gpus = {
        "a": MI300X,
        "b": replace(MI300X, names=MI300X.names[:7]),
        "c": GpuFacts(("AMD Instinct MI355X",) * 8, ("gfx950",) * 8, MI300X.built_for),
    }
    assert faults(host_checks.judge_gpus(gpus, None)) == [
        ("broken", "gpus", "b"),
        ("warning", "gpus", "c"),
        ("broken", "gfx", "c"),
    ]
    assert faults(host_checks.judge_gpus({"b": gpus["b"]}, 4)) == []
    assert faults(host_checks.judge_gpus({"a": GpuFacts()}, None)) == [("broken", "gpus", "a")]
    assert faults(host_checks.judge_targets("a", ["gfx90a"], MI300X.built_for)) == []


def test_memory_and_kernel_settings_only_warn():
    nodes = [
        replace(HOST, name=n, free_memory=s * GIB) for n, s in zip("abc", (9, 15, 99), strict=True)
    ]
    assert faults(host_checks.judge_memory(nodes, 10 * GIB, 20 * GIB)) == [
        ("warning", "memory", "a"),
        ("warning", "memory", "b"),
    ]
    tuned = replace(HOST, fabric="infiniband", kernel_arguments="ro iommu=pt")
    assert faults(host_checks.judge_kernel(tuned)) == []
    plain = replace(tuned, locked_memory=2**16, balances_numa=True, kernel_arguments="ro")
    assert [check for _, check, _ in faults(host_checks.judge_kernel(plain))] == [
        "memory",
        "kernel",
        "kernel",
    ]


def test_the_fabric_is_that_of_a_live_port_and_gets_its_preset(tmp_path):
    assert find_fabric(tmp_path) is None
    for card, layer, state in (("0", "InfiniBand", "1: DOWN"), ("1", "Ethernet", "4: ACTIVE")):
        (port := tmp_path / f"class/infiniband/mlx5_{card}/ports/1").mkdir(parents=True)
        (port / "link_layer").write_text(f"{layer}\n")
        (port / "state").write_text(f"{state}\n")
    assert find_fabric(tmp_path) == "roce"
    (hint,) = host_checks.suggest_presets([], MI300X.names, ["roce"])
    assert "cluster.presets=[mi300x,roce]" in hint.text
    assert not [
        *host_checks.suggest_presets(["lumi", "MI250X"], ["AMD Instinct MI250X"], ["slingshot"])
    ]


def rccl_log(*lines):
    return "".join(f"node:7:9 [0] NCCL INFO {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("way", "fabric", "expected"),
    [
        ("[send] via NET/Socket/1 comm 0x9e nRanks 16", "slingshot", ["broken"]),
        ("[send] via NET/Socket/0", None, ["warning"]),
        ("[receive] via NET/AWS Libfabric/2/GDRDMA", "slingshot", []),
        ("[send] via NET/IB/0/GDRDMA", "infiniband", []),
        ("via SHM/direct/direct", "infiniband", ["warning"]),
    ],
)
def test_the_transport_is_read_from_the_channels(way, fabric, expected):
    log = rccl_log(
        "NET/Socket : Using [0]eth0:10.0.0.1<0>",
        "Channel 00/0 : 0[c1000] -> 1[c6000] via P2P/IPC comm 0x9e nRanks 16",
        f"Channel 01/0 : 0[c1000] -> 8[c1000] {way}",
    )
    found = judge_transports("a", transports_in(log), fabric, has_peers=True)
    assert [level for level, *_ in faults(found)] == expected


def test_tcp_does_not_matter_on_one_node_and_an_empty_log_is_no_success():
    ways = transports_in(rccl_log("Using network Socket", "Channel 00 : 0[0] -> 1[1] via P2P/IPC"))
    assert ways == {"P2P", "NET/Socket"}
    assert faults(judge_transports("a", ways, "slingshot", has_peers=False)) == []
    assert faults(judge_transports("a", set(), None, has_peers=True))


def test_suggested_presets_replace_those_that_they_contradict():
    (hint,) = host_checks.suggest_presets(["mi250x", "infiniband"], MI300X.names, ["roce"])
    assert "cluster.presets=[mi300x,roce]" in hint.text
