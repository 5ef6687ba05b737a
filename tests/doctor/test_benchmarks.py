import itertools
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.doctor import benchmarks
from monarch_slurm.doctor.benchmarks import bisect, neighbour_speeds, slow_nodes, slow_ones
from monarch_slurm.doctor.probes import MatmulResult, ProbeWorkers
from monarch_slurm.rundir import RunDir
from tests.doctor.synthetic import SimulatedWorkers, faults


def network(rates, calls=None):
    """A group is as fast as its slowest node."""

    def measure(groups):
        members = [node for group in groups for node in group]
        assert len(members) == len(set(members))
        if calls is not None:
            calls.append(groups)
        return [min(rates[node] for node in group) for group in groups]

    return measure


@given(st.lists(st.sampled_from([0, 10, 80, 90, 100]), min_size=1, max_size=30), st.integers(0, 30))
def test_just_the_slow_and_the_dead_are_named_given_one_sound_pair(others, turn):
    ring = [100, 100, *others]
    turn %= len(ring)
    rates = {f"n{index}": rate for index, rate in enumerate(ring[turn:] + ring[:turn])}
    calls = []
    pairs = neighbour_speeds(list(rates), network(rates, calls))
    assert len(calls) <= 3
    assert len(pairs) == len(rates)
    named = set(slow_nodes(pairs, network(rates), 0.5))
    assert {node for node, rate in rates.items() if rate == 0} <= named
    assert all(rates[node] <= 10 for node in named)
    if ring.count(10) <= len(ring) // 3:
        assert named == {node for node, rate in rates.items() if rate <= 10}


def test_two_nodes_are_measured_once_and_neither_is_blamed():
    measure = network({"a": 100, "b": 1})
    pairs = neighbour_speeds(["a", "b"], measure)
    assert pairs == {("a", "b"): 1}
    assert slow_nodes(pairs, measure, 0.5) == {}


def test_a_node_that_was_only_busy_is_cleared():
    pairs = {("a", "b"): 100, ("b", "c"): 3, ("c", "a"): 3}
    answers = iter([3, 100, 95, 100])
    assert slow_nodes(pairs, lambda groups: [next(answers)], 0.5) == {}
    # Nor is it blamed when everything has become slow.
    assert slow_nodes(pairs, lambda groups: [3], 0.5) == {}


def test_a_device_is_named_only_if_it_is_slow_every_time():
    retries = iter([{"busy": 20, "slow": 31, "a": 100}, {"busy": 99, "slow": 30, "a": 98}])
    found = slow_ones({"a": 100, "busy": 10, "slow": 30}, lambda keys: next(retries), 0.7)
    assert {key: (lag.speed, lag.usual) for key, lag in found.items()} == {"slow": (31, 98)}


def test_halving_ends_at_the_smallest_group_that_holds_the_fault():
    nodes = tuple("abcdefghijklmnop")
    for one, other in itertools.combinations(nodes, 2):
        group = bisect(nodes, lambda group: {one, other} <= set(group))  # noqa: B023
        assert {one, other} <= set(group)
        assert len(group) == 2 ** (nodes.index(one) ^ nodes.index(other)).bit_length()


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
