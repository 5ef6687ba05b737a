from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_slurm.data.sampler import interleave, samples_per_source, shuffled_index, whole_shares


@settings(max_examples=25)
@given(st.integers(1, 100), st.integers().map(str))
def test_a_shuffle_is_a_permutation(count, key):
    assert sorted(shuffled_index(index, count, key) for index in range(count)) == list(range(count))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=7))
def test_sources_take_turns_in_exact_proportion_and_never_drift(shares):
    had, total = [0] * len(shares), sum(shares)
    for number in range(2 * total):
        assert had == samples_per_source(number, shares)
        assert all(abs(n - number * s / total) < 2 for n, s in zip(had, shares, strict=True))
        source, turn = interleave(number, shares)
        assert turn == had[source]
        had[source] += 1
    assert samples_per_source(10**15 * total, shares) == [10**15 * share for share in shares]


def test_weights_mean_what_was_written():
    assert whole_shares([0.1, 0.2, 0.7]) == whole_shares([10, 20, 70]) == [1, 2, 7]
    assert whole_shares([1e-6, 1.0]) == [1, 10**6]
