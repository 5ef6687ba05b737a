"""The recovery budgets of scripts and programs, whose progress only a `Loop` can show."""

from monarch_slurm.recovery.policy import (
    Finish,
    Limits,
    PolicyState,
    Requeue,
    Restart,
    decide,
    replay,
)
from monarch_slurm.rundir import events

STARTED = events.JobStarted(host="h", pid=1, process_started=0, nodes=1)
TIME_LIMIT = [events.Interrupted(cause="time_limit"), events.Drained(step=0)]
KILLED = events.Failed(cause="worker_died", step=0, detail="killed")
RAISED = events.Failed(cause="exception", step=0, detail="KeyError", signature="KeyError")


def outcomes(history):
    """The restarts and requeues, and the error that the run ends with."""
    run, taken = PolicyState(), []
    limits = Limits(max_restarts=1, max_requeues=1, max_interruptions=20)
    for event in [STARTED, *history]:
        run, action = decide(run, event, limits)
        if isinstance(action, Finish):
            return [*taken, action.error]
        if isinstance(action, Requeue):
            run, _ = decide(run, STARTED, limits)
        taken += [action] if isinstance(action, Restart | Requeue) else []
    return taken


def test_a_script_goes_through_many_time_limits_but_not_for_ever():
    *requeues, error = outcomes(TIME_LIMIT * 100)
    assert requeues == [Requeue()] * 20
    assert "recovery.max_interruptions" in error


def test_files_that_a_script_wrote_renew_no_budget():
    assert outcomes([events.Progressed(), KILLED] * 100) == [
        Restart(),
        Requeue(),
        "Gave up after 1 restart(s) and 1 requeue(s).\nkilled",
    ]


def test_failures_are_forgiven_when_a_job_lasts_until_its_time_limit():
    assert outcomes([RAISED, *TIME_LIMIT] * 5) == [Restart(), Requeue()] * 5


def test_the_same_exception_twice_ends_the_run_with_no_requeue():
    assert outcomes([RAISED] * 5) == [Restart(), "The same error came twice.\nKeyError"]


def test_a_loop_that_saves_nothing_before_its_time_limits_spends_the_requeues():
    loop = events.LoopStarted(step=0, steps=10, checkpoint=None)
    *requeues, error = outcomes([loop, *TIME_LIMIT] * 5)
    assert requeues == [Requeue()]
    assert "before it saved any progress" in error


def test_a_script_shrinks_and_retries_its_last_save_only_if_it_has_a_loop():
    limits = Limits(3, 3, min_nodes=1, has_snapshots=True, max_interruptions=20)
    started = events.JobStarted(host="h", pid=1, process_started=0, nodes=2)
    loop = events.LoopStarted(step=0, steps=10, checkpoint=None)
    lost = events.NodeLost(node=1, host="b", reason="silent")
    failed = events.Failed(cause="node_lost", step=0, detail="", node=1)

    def answer(*history):
        return decide(replay([started, *history[:-1]], limits), history[-1], limits)[1]

    assert answer(loop, lost, failed) == Restart("shrink")
    assert answer(lost, failed) == Requeue()
    assert answer(loop, TIME_LIMIT[0], KILLED) == Restart()
    assert answer(TIME_LIMIT[0], KILLED) == Requeue()
