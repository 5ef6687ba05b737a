"""What a snapshot costs, and the interval that follows from it."""

import pytest

from monarch_slurm.controller.snapshot_cost import SnapshotCost
from monarch_slurm.controller.snapshots import LOST_SECONDS, choose_interval, interval
from monarch_slurm.worker.protocol import SnapshotKept, StepMetrics

DAY = 86400


def measured(*rounds, answers_late=False):
    """Each round is a snapshot's times, and the seconds of the steps that follow it."""
    cost, step = SnapshotCost(), 0
    for kept, times in rounds:
        cost.note_order(step)
        steps = [StepMetrics(step + n + 1, seconds, {}) for n, seconds in enumerate(times)]
        if not answers_late:
            cost.note_kept(step, kept)
        cost.note_steps(steps)
        if answers_late:
            cost.note_kept(step, kept)
        step += len(steps)
    return cost.seconds()


@pytest.mark.parametrize("answers_late", [False, True])
@pytest.mark.parametrize(
    ("kept", "times", "expected"),
    [
        (SnapshotKept(0.01, 5), [1] * 40, 0.01),
        (SnapshotKept(0.01, 2), [1.25, 1.25] + [1] * 40, 0.51),
        (SnapshotKept(0.2, 0.001), [1.5] + [1] * 40, 0.201),
        (SnapshotKept(0.01, 0.5), [1], 0.51),
    ],
    ids=[
        "a long copy that slows no step",
        "a copy that slows two steps",
        "a pause, and a step that is slow for another reason",
        "no step to compare with",
    ],
)
def test_the_cost_is_the_time_that_training_loses(kept, times, expected, answers_late):
    assert measured(*[(kept, times)] * 4, answers_late=answers_late) == pytest.approx(expected)


def test_the_allocation_of_the_two_buffers_is_not_counted():
    first, later = (SnapshotKept(9, 9), [9, 1, 1]), (SnapshotKept(0.1, 0), [1, 1])
    assert measured(first, first) is None
    assert measured(first, first, later) == 0.1


@pytest.mark.parametrize("grant", [0.4, 0.7, 1.0, 1.7])
@pytest.mark.parametrize(("cost", "between_faults"), [(0.02, 30 * DAY), (0.1, 60), (0.1, 500)])
def test_affordable_snapshots_lose_under_two_seconds(cost, between_faults, grant):
    assert choose_interval(cost, 0.01, grant, between_faults, "cpu") < LOST_SECONDS


@pytest.mark.parametrize("cost", [0.001, 0.01, 0.1, 1, 10])
@pytest.mark.parametrize(
    ("device", "between_faults", "share"), [("cuda", 5, 0.01), ("cpu", 5, 0.1), ("cpu", 600, 0.02)]
)
def test_snapshots_never_take_more_than_their_share(cost, device, between_faults, share):
    assert cost / choose_interval(cost, 0.01, 0.4, between_faults, device) <= share * 1.001


def test_a_copy_that_outlasts_the_two_seconds_is_taken_at_youngs_interval():
    assert choose_interval(0.05, 10, 34, DAY, "cuda") == interval(0.05, DAY)
