import itertools

from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.doctor.outliers import bisect, neighbour_speeds, slow_nodes, slow_ones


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
