"""How a worker's steps end when the controller takes its grants back."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm.worker.step_gate import StepGate


@pytest.fixture
def gate():
    return StepGate()


@pytest.mark.parametrize(("limit", "may_begin"), [(3, False), (4, True)])
def test_a_held_rank_waits_to_learn_whether_another_has_begun_its_next_step(gate, limit, may_begin):
    assert gate.may_begin(3) and gate.hold((1, 1)) == 3
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(gate.may_begin, 4)
        with pytest.raises(TimeoutError):
            asked.result(0.05)
        gate.limit((1, 1), limit)
        assert asked.result(10) == may_begin
    assert not gate.may_begin(5) and gate.has_refused
    gate.reopen((1, 1))
    assert gate.may_begin(limit + 1) and not gate.has_refused


def test_a_limit_that_is_overtaken_by_the_end_of_the_revocation_does_not_stay(gate):
    with ThreadPoolExecutor(1) as thread:
        reopened = thread.submit(gate.reopen, (1, 1))
        with pytest.raises(TimeoutError):
            reopened.result(0.05)
        gate.limit((1, 1), 3)
    gate.hold((1, 1))  # it comes last of all
    assert gate.may_begin(4)


def test_a_revocation_that_a_failure_cut_short_does_not_reach_the_next_generation(gate):
    gate.limit((1, 1), 3)
    assert not gate.may_begin(4)
    gate.begin_generation(2)
    gate.hold((1, 2))
    gate.limit((1, 2), 3)
    assert gate.may_begin(4)
