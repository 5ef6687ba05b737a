"""The simulated month's accounting, against sums that can be done on paper."""

from dataclasses import replace

import pytest

from tests.benchmarks.month import REQUEUE_ALONE, WITHOUT
from tests.benchmarks.replay import DAY, STOPS, Assumed, Fault, Ladder, Replay, draw_faults

ONE_DAY = Assumed(days=1, nodes=16, spares=2, copy=1e-9)
BEGUN = ONE_DAY.job_start + ONE_DAY.restart


@pytest.mark.parametrize(
    ("ladder", "actions", "lost"),
    [
        (Ladder(), {"replica": 1, "regroup": 1}, 10 + 2 * 15 + (120 - 15) / 16),
        (Ladder(replicas=False), {"spare": 1}, 10 + 120),
        (Ladder(replicas=False, snapshots=False), {"spare": 1}, 10 + 120 + 300 + 500),
        (Ladder(replicas=False, spares=False), {"shrink": 1}, 130 + (DAY - 2430) / 16),
        (REQUEUE_ALONE, {"requeue": 1}, 10 + 1800 + 300 + 120 + 300 + 500),
    ],
)
def test_what_a_lost_node_costs(ladder, actions, lost):
    replay = Replay(ONE_DAY, ladder).run([Fault(1800 + 500, "node_lost", seat=5)])
    assert replay.actions == actions
    assert replay.work == pytest.approx(DAY - BEGUN - lost, abs=0.1)
    assert replay.goodput == pytest.approx(replay.work / DAY * (16 / 18 if ladder.spares else 1))


@pytest.mark.parametrize("changes", WITHOUT.values())
@pytest.mark.parametrize("replicas", [True, False])
def test_every_second_is_counted_once(changes, replicas):
    assumed = Assumed(days=3, nodes=32)
    faults = [replace(f, seat=f.seat % 32) for f in draw_faults(Assumed(days=3), seed=1)]
    replay = Replay(assumed, Ladder(replicas=replicas, **changes)).run(faults)
    assert replay.seconds.total() == pytest.approx(3 * DAY)
    assert min(replay.seconds.values()) >= 0 and replay.actions.total() >= len(faults) / 2


def test_faults_come_at_the_published_rate():
    assert sum(STOPS.values()) == 419
    assert len(draw_faults(Assumed(days=540), seed=0)) == pytest.approx(4190, rel=0.05)
