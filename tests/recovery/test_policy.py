import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.recovery.observations import DrainOrdered, Halted, UserCodeExited
from monarch_slurm.recovery.policy import (
    Drain,
    Finish,
    Limits,
    PolicyState,
    Requeue,
    Restart,
    answer_lost_controller,
    decide,
    interpret,
)
from monarch_slurm.rundir import events

STARTED = events.JobStarted(host="h", pid=1, process_started=0, nodes=1)
LAUNCHED = events.Launched(host="h", pid=1, process_started=0, name="n", steps=100)
PREEMPTED = events.Interrupted(cause="preemption")


def died(step, cause="worker_died"):
    return events.Failed(cause=cause, step=step, detail="rank 3 died")


def saved(step):
    return events.CheckpointCommitted(step=step, path="", seconds=1)


def actions(history, max_restarts=1, max_requeues=1):
    """Plays the controller: each Requeue starts a job, and a Finish is written down."""
    run, limits, taken = PolicyState(), Limits(max_restarts, max_requeues), []
    for event in history:
        run, action = decide(run, event, limits)
        if isinstance(action, Requeue):
            run, _ = decide(run, STARTED, limits)
        if isinstance(action, Finish):
            run, _ = decide(run, events.Finished(state=action.state), limits)
        taken += [action.state if isinstance(action, Finish) else action] if action else []
    return taken


def test_a_failure_that_recurs_climbs_the_ladder_and_stops():
    assert actions([died(5)] * 4) == [Restart(), Requeue(), "failed"]


def test_no_restarts_means_requeue():
    assert actions([died(5)], max_restarts=0) == [Requeue()]


def test_progress_renews_the_budgets():
    assert actions([died(step) for step in range(1, 9)]) == [Restart()] * 8


def test_a_lost_node_cannot_be_restarted():
    lost = events.NodeLost(node=0, host="h", reason="")
    assert actions([lost, died(5, "node_lost")]) == [Requeue()]


def test_interruptions_that_saved_something_are_free():
    history = [
        event for step in (1, 2, 3) for event in (PREEMPTED, saved(step), events.Drained(step=step))
    ]
    assert actions(history, max_requeues=0) == [Drain(), Requeue()] * 3


def test_interruptions_that_saved_nothing_are_not():
    assert actions([PREEMPTED, events.Drained(step=9)] * 2) == [
        Drain(),
        Requeue(),
        Drain(),
        "failed",
    ]


def test_a_stop_outranks_a_preemption_in_either_order():
    stop, drained = events.StopRequested(), events.Drained(step=1)
    assert actions([PREEMPTED, stop, drained])[-1] == "stopped"
    assert actions([stop, PREEMPTED, died(1)]) == [Drain(), "stopped"]


def test_a_second_divergence_at_one_step_is_final():
    diverged = events.Failed(cause="non_finite_loss", step=5, detail="", signature="nan")
    assert actions([diverged] * 2, max_restarts=9) == [Restart(), "failed"]


def test_saves_that_keep_failing_end_the_run():
    failed = events.CheckpointFailed(step=1, reason="full")
    assert actions([failed, failed, saved(3), failed, failed]) == []
    assert actions([failed] * 3) == ["failed"]


def test_resuming_by_hand_renews_the_budgets():
    assert actions([died(5)] * 3 + [LAUNCHED, died(5)])[-2:] == ["failed", Restart()]


STEPS = st.integers(0, 3)
TROUBLE = st.lists(
    st.builds(died, STEPS, st.sampled_from(["worker_died", "node_lost", "hang"]))
    | st.builds(saved, STEPS)
    | st.builds(events.Drained, step=STEPS)
    | st.just(PREEMPTED),
    max_size=40,
)


@given(TROUBLE, TROUBLE)
def test_nothing_revives_a_cancelled_run(before, after):
    taken = actions([*before, events.CancelRequested(), *after])
    assert taken == actions([*before, events.CancelRequested()])
    assert taken[-1] in ("cancelled", "failed")


@given(TROUBLE, st.integers(0, 3), st.integers(0, 3))
def test_failures_without_progress_always_end_the_run(before, max_restarts, max_requeues):
    stuck = [died(3)] * (max_restarts + max_requeues + 2)
    assert actions(before + stuck, max_restarts, max_requeues)[-1] == "failed"


@pytest.mark.parametrize(
    ("node", "situation", "answer"),
    [
        (1, {}, "take_over"),
        (2, {}, "wait"),
        (1, {"max_restarts": 0}, "requeue"),
        (1, {"is_successor_starting": True}, "wait"),
        (1, {"has_quorum": lambda: False}, "wait"),
        (2, {"voters": {0, 2}}, "take_over"),
        (1, {"voters": {0}, "may_controller_live": True}, "wait"),
        (1, {"voters": {0}}, "take_over"),
    ],
)
def test_only_the_lowest_voter_of_a_majority_answers_a_lost_controller(node, situation, answer):
    usual = {
        "voters": {0, 1, 2},
        "is_successor_starting": False,
        "may_controller_live": False,
        "has_quorum": lambda: True,
        "max_restarts": 1,
    }
    assert answer_lost_controller(node, {1, 2}, **usual | situation) == answer


def test_user_code_that_exits_while_the_run_drains_has_not_completed():
    exited = UserCodeExited(step=3)
    assert interpret(PolicyState(), exited) == [events.Completed()]
    for phase in ("vacating", "stopping", "reconfiguring"):
        assert interpret(PolicyState(phase=phase), exited) == [events.Drained(step=3)]


@pytest.mark.parametrize(
    ("is_working", "follows_restart", "waits"),
    [(False, False, False), (True, False, True), (False, True, True)],
)
def test_a_drain_waits_only_for_workers_that_may_hold_state(is_working, follows_restart, waits):
    recorded = interpret(PolicyState(), DrainOrdered(3, is_working, follows_restart))
    assert recorded == ([] if waits else [events.Drained(step=3)])


@pytest.mark.parametrize(
    ("is_early", "is_draining", "problem", "kind"),
    [
        (True, True, None, events.Drained),
        (True, True, "disk full", events.Drained),
        (True, False, "disk full", events.Paused),
        (False, False, None, events.Completed),
        (False, True, None, events.Completed),
        (False, True, "disk full", events.Aborted),
    ],
)
def test_a_halt_completes_the_run_only_at_a_saved_last_step(is_early, is_draining, problem, kind):
    [event] = interpret(PolicyState(), Halted(3, is_early, is_draining, problem))
    assert type(event) is kind
