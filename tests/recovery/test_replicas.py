"""What the policy does where healthy replicas can train on."""

from monarch_slurm.recovery.observations import Halted
from monarch_slurm.recovery.policy import (
    Drain,
    Finish,
    Limits,
    PolicyState,
    Restart,
    decide,
    interpret,
    leaving_replicas,
    replica_backoff_seconds,
)
from monarch_slurm.rundir import events

GO_ON = Restart("replica", keeps_replicas=True)


def play(*history, spares=0, min_replicas=2):
    run, taken = PolicyState(), []
    limits = Limits(3, 0, spare_nodes=spares, min_replicas=min_replicas, has_snapshots=True)
    for event in (
        events.JobStarted(host="h", pid=1, process_started=0, nodes=3 + spares),
        *history,
    ):
        run, action = decide(run, event, limits)
        taken += [action] if action else []
    return taken, run.node_pool.members


def failed(healthy, cause="worker_died"):
    return events.Failed(cause=cause, step=5, detail="", healthy_replicas=healthy)


def slow(node):
    return events.StragglerFound(rank=0, host="h", node=node, step=5, part="data", ratio=2)


def test_replicas_go_on_only_if_enough_are_healthy_and_the_state_is_sound():
    assert play(failed(2), failed(1), failed(2, "corruption"))[0] == [GO_ON, Restart(), Restart()]
    assert play(failed(2), min_replicas=None)[0] == [Restart()]
    assert play(*map(failed, range(9, 0, -1)))[0] == [*[GO_ON] * 8, Restart()]


def test_a_lost_node_is_done_without_or_replaced_and_its_return_stops_nobody():
    lost = (events.NodeLost(node=1, host="h", reason=""), failed(2, "node_lost"))
    assert play(*lost) == ([GO_ON], (0, 2))
    assert play(*lost, events.NodeReturned(node=1, host="h")) == ([GO_ON], (0, 2, 1))
    assert play(*lost, spares=1) == ([GO_ON], (0, 3, 2))


def test_a_replica_that_never_starts_on_its_node_gets_a_spare():
    false_start = events.ReplicaNotStarted(replica=1, reason="", node=1)
    assert play(*[false_start] * 2, spares=1) == ([], (0, 1, 2))
    assert play(*[false_start] * 3, spares=1) == ([], (0, 3, 2))


def test_a_stop_that_meets_a_pause_or_a_failure_still_saves():
    history = (events.StopRequested(), events.Paused(step=5), failed(2), events.Drained(step=5))
    regroup = Restart("regroup", keeps_replicas=True)
    assert play(*history)[0] == [Drain(), regroup, GO_ON, Finish("stopped")]


def test_a_straggler_is_replaced_only_by_a_spare_and_not_back_and_forth():
    assert play(slow(1)) == ([], (0, 1, 2))
    swapped = play(slow(1), events.Drained(step=5), slow(3), spares=1, min_replicas=None)
    assert swapped == ([Drain(), Restart("spare")], (0, 3, 2))


def test_a_replica_that_keeps_failing_to_start_waits_ever_longer_but_five_minutes_at_most():
    assert [replica_backoff_seconds(n) for n in (0, 1, 2, 3, 4, 50)] == [0, 0, 1, 3, 7, 300]


def test_replicas_leave_on_request_only_if_enough_remain():
    limits = Limits(3, 0, min_replicas=2)
    assert leaving_replicas([0, 1, 2], {2, 3}, limits) == (2,)
    assert leaving_replicas([0, 1, 2], {1, 2}, limits) == ()


def test_a_pause_records_the_replicas_that_join_and_leave():
    halted = Halted(3, is_early=True, is_draining=False, joining=(1,), leaving=(2,))
    assert interpret(PolicyState(), halted) == [events.Paused(step=3, joining=[1], leaving=[2])]
