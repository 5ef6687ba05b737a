"""The facts and logs here are synthetic."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.data.corpus import Corpus
from monarch_slurm.doctor import benchmarks, findings, host_checks, login_checks, program
from monarch_slurm.doctor.host_checks import (
    GpuFacts,
    HostFacts,
    find_fabric,
    judge_transports,
    transports_in,
)
from monarch_slurm.doctor.login_checks import judge_room
from monarch_slurm.doctor.probes import FailedCall, MatmulResult, ProbeWorkers
from monarch_slurm.node.versions import TorchBuild
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, read_json
from tests.support.runs import REPOSITORY, TINY

GIB = 2**30
ROCM = TorchBuild("2.13.0+rocm7.2", hip="7.2.26015")
HOST = HostFacts(name="a", versions={"torch": ROCM.version}, build=ROCM)
MI300X = GpuFacts(("AMD Instinct MI300X",) * 8, ("gfx942",) * 8, ("gfx90a:xnack-", "gfx942"))


def faults(found):
    found = [item for item in found if item.level != "ok"]
    assert all(item.fix for item in found)
    return [(item.level, item.check, *item.nodes) for item in found]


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


class SimulatedWorkers:
    kind, per_node = "cuda", 2

    def __init__(self, rate):
        self.rate, self.failures, self.wrong_sums = rate, {}, []

    def all_reduce(self, groups):
        self.failures |= {group: "it hung" for group in groups if not self.rate(group)}
        return [*map(self.rate, groups)]

    def multiply(self, devices):
        odd = {("b", 1): MatmulResult("3 values are wrong"), ("c", 0): MatmulResult(None, 2e14)}
        return {device: odd.get(device, MatmulResult(None, 6e14)) for device in devices}


def test_measurements_become_findings_about_nodes():
    nodes = list("abcdefgh")
    workers = SimulatedWorkers(lambda group: 0 if "d" in group else 1e9 if "g" in group else 4e10)
    wrong, slow, _ = benchmarks.check_devices(workers, nodes)
    assert (wrong.nodes, wrong.text) == (("b",), "GPU 1: 3 values are wrong")
    assert (slow.nodes, slow.text[:13]) == (("c",), "GPU 0 is slow")
    for check in (benchmarks.check_within_nodes, benchmarks.check_between_nodes):
        dead, slow, *sound = check(workers, nodes)
        assert (dead.nodes, slow.nodes, faults(sound)) == (("d",), ("g",), [])
        assert "it hung" in dead.text
        assert "1.0 GB/s" in slow.text


def test_a_fault_that_no_pair_shows_is_narrowed_down():
    workers = SimulatedWorkers(lambda group: 0 if {"a", "c"} <= set(group) else 4e10)
    *_, last = benchmarks.check_between_nodes(workers, list("abcdefgh"))
    assert last.level == "broken"
    assert "among a,b,c,d," in last.text


def test_an_examination_of_gpu_nodes_goes_on_without_the_bad_ones(tmp_path, monkeypatch):
    versions = {"torch": ROCM.version, "rocm": "7.2.0", "amdgpu": "6.16.6"}
    host = replace(HOST, versions=versions, granted_gpus=8, fabric="infiniband")
    facts = [replace(host, name=name) for name in "abcdefg"]
    facts[3] = replace(facts[3], kfd_problem="it has no /dev/kfd")
    workers = SimulatedWorkers(lambda group: 4e10)
    workers.transports = {"a": {"P2P", "NET/IB"}, "f": {"P2P", "NET/Socket"}}
    workers.stop = lambda nodes: None

    class Simulated(program.NodeChecks):
        def _gather_host_facts(self):
            self._hosts = {host.name: number for number, host in enumerate(facts)}
            return facts

        def _ask_torch(self, nodes):
            return dict.fromkeys(nodes, MI300X) | {"e": FailedCall("it was killed by SIGABRT")}

    def make_workers(hosts, kind, per_node, rundir):
        assert (kind, per_node) == ("cuda", 8)
        return workers

    monkeypatch.setattr(program, "ProbeWorkers", make_workers)
    rundir = RunDir(tmp_path)
    StoredRecipe(load_recipe(TINY, ["cluster.procs_per_node=auto"]), Corpus()).write(rundir)
    Simulated(rundir, program.Requirements("auto", None, 0, 0)).run()
    found = findings.from_json(read_json(program.findings_file(rundir)))
    assert sorted((node, check) for _, check, node in faults(found)) == [
        ("b", "multiply"),
        ("c", "multiply"),
        ("d", "gpus"),
        ("e", "gpus"),
        ("f", "transport"),
    ]
    assert "over 3 nodes" in findings.as_text(found)
    assert "cluster.presets=[infiniband,mi300x]" in found[-1].text


def test_checkpoints_need_room_for_one_more_than_is_kept():
    settings = ["checkpoint.keep=3", "model.vocab_size=128256"]
    recipe = load_recipe(REPOSITORY / "recipes/llama3_8b.yaml", settings)
    recipe = replace(recipe, checkpoint=replace(recipe.checkpoint, keep_every=None))
    size = 12 * 8_030_261_248
    assert judge_room(recipe, 4 * size, 0).level == "ok"
    assert judge_room(recipe, 4 * size - 1, 0).level == "broken"
    assert judge_room(recipe, size, 3).level == "ok"
    assert judge_room(recipe, size - 1, 9).level == "broken"


@pytest.mark.parametrize(
    ("options", "fields", "expected"),
    [
        ({}, {}, []),
        ({"time": "2-0"}, {}, [("broken", "partition")]),
        ({"time": "infinite"}, {}, [("broken", "partition")]),
        ({"time": "2-0", "qos": "long"}, {}, [("warning", "partition")]),
        ({"nodes": "33"}, {}, [("broken", "partition")]),
        ({"partition": "gpu,typo"}, {}, [("broken", "partition")]),
        ({}, {"State": "DOWN"}, [("warning", "partition")]),
        ({}, {"PreemptMode": "REQUEUE", "GraceTime": "10"}, [("warning", "grace")]),
        ({}, {"PreemptMode": "REQUEUE", "GraceTime": "120"}, []),
        ({}, {"PreemptMode": "CANCEL"}, [("warning", "grace")]),
        ({"requeue": False}, {}, [("warning", "requeue")]),
    ],
)
def test_a_request_against_its_partition(options, fields, expected):
    gpu = {"PartitionName": "gpu", "Default": "YES", "MaxTime": "1-00:00:00", "MaxNodes": "32"}
    config = {"PreemptType": "preempt/partition_prio", "KillWait": "30"}
    options = {"time": "24:00:00", "nodes": "32", "requeue": True} | options
    assert faults(login_checks.judge_request(options, [gpu | fields], config, 100)) == expected


def test_the_report_says_each_thing_once_and_ends_with_the_worst():
    found = [findings.broken("gpus", "it is gone", "Find it.", f"n{index}") for index in range(10)]
    found = findings.merged([*found, findings.ok("storage", "there is room")])
    assert findings.as_text(found).splitlines() == [
        "ok       storage     there is room",
        "",
        "BROKEN   gpus        n0, n1, n2, n3, n4, n5, n6, n7 and 2 more: it is gone",
        "                Fix: Find it.",
        "",
        "1 broken, 0 warning(s). Bad nodes: n0,n1,n2,n3,n4,n5,n6,n7,n8,n9",
    ]


def test_a_resumed_run_that_lacks_room_only_for_milestones_gets_a_warning():
    settings = ["checkpoint.keep=3", "checkpoint.keep_every=100", "model.vocab_size=128256"]
    recipe = load_recipe(REPOSITORY / "recipes/llama3_8b.yaml", settings)
    assert judge_room(recipe, 2 * 12 * 8_030_261_248, 3).level == "warning"


def test_suggested_presets_replace_those_that_they_contradict():
    (hint,) = host_checks.suggest_presets(["mi250x", "infiniband"], MI300X.names, ["roce"])
    assert "cluster.presets=[mi300x,roce]" in hint.text


def test_a_wrong_multiply_counts_even_if_it_was_only_to_confirm_a_delay():
    workers = SimulatedWorkers(None)
    odd = iter([MatmulResult(None, 1e12), MatmulResult("3 values are wrong")])
    fast = MatmulResult(None, 6e14)
    workers.multiply = lambda devices: {
        d: next(odd, fast) if d == ("b", 0) else fast for d in devices
    }
    wrong, sound = benchmarks.check_devices(workers, list("abc"))
    assert (wrong.nodes, wrong.text) == (("b",), "GPU 0: 3 values are wrong")
    assert "at 600.0 TFLOP/s to" in sound.text


def test_a_wrong_sum_counts_even_if_it_does_not_recur(tmp_path):
    workers = ProbeWorkers({}, "cpu", 1, RunDir(tmp_path))
    for group in (("a",), ("b", "c"), ("c", "blamed")):
        assert workers._bandwidth(group, [SimpleNamespace(is_right=False)]) == 0
    found = faults(benchmarks.check_sums(workers, list("abc")))
    assert found == [("broken", "all-reduce", "a"), ("broken", "all-reduce")]
