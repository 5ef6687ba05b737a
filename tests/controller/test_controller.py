"""The real loop, policy, generation and journal, with pretended workers and time."""

from functools import partial
from types import SimpleNamespace

import pytest

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.rundir import events


class FakeJob:
    """Answers as a Slurm job would that has `seconds` to live, and records a requeue."""

    id = "7"

    def __init__(self, seconds=None, ending=None):
        self.seconds, self._ending, self.requeues = seconds, ending, 0
        self.on_question = lambda: None

    def info(self):
        self.on_question()
        return SimpleNamespace(running=True, seconds_left=self.seconds, time_limit=60)

    def ending(self, info, has_lost_first_node):
        return self._ending

    def is_reachable(self):
        return True

    def requeue_or_resubmit(self, rundir, has_lost_first_node):
        self.requeues += 1
        return events.Requeued()


def recoveries(state):
    return [(recovery.cause, recovery.action) for recovery in state.recoveries]


def test_an_undisturbed_run_trains_each_step_once_and_saves_on_schedule(make_run):
    run = make_run()
    assert run.control().state == "completed"
    assert run.pool.trained == [*range(1, 11)]
    assert run.saved_steps() == [4, 8, 10] == [c.step for c in list_checkpoints(run.rundir)]


def test_the_log_says_what_failed_and_what_is_done_about_it(make_run, caplog):
    caplog.set_level("INFO", logger="monarch_slurm")
    run = make_run()
    run.at_step(7, partial(run.pool.kill_rank, 1))
    run.control()
    [line] = caplog.messages
    assert line.startswith("Starting a new generation of workers (restart) after the event Failed")
    assert "cause worker_died" in line and "rank 1" in line


def test_a_killed_worker_is_named_and_training_resumes_from_the_last_checkpoint(make_run):
    run = make_run()
    run.at_step(7, partial(run.pool.kill_rank, 1))
    state = run.control()
    assert (state.state, recoveries(state)) == ("completed", [("worker_died", "restart")])
    assert (state.last_failure.rank, state.last_failure.host) == (1, "n1")
    assert run.pool.trained == [*range(1, 7), *range(5, 11)]
    assert state.recoveries[0].steps_lost == 2


def test_a_hang_is_noticed_after_thirty_seconds_and_its_stacks_are_kept(make_run):
    run = make_run()
    run.at_step(7, run.pool.hang)
    state = run.control()
    assert (state.state, recoveries(state)) == ("completed", [("hang", "restart")])
    assert state.last_failure.waited == pytest.approx(30, abs=1)
    assert (run.rundir.logs / "stacks-generation1.txt").read_text() == "the stacks"


def test_a_spare_takes_the_place_of_a_lost_node(make_run):
    run = make_run("cluster.spare_nodes=1")
    run.at_step(7, partial(run.pool.lose_node, 1))
    state = run.control()
    assert (state.state, recoveries(state)) == ("completed", [("node_lost", "spare")])
    assert [started.nodes for started in run.events(events.GenerationStarted)] == [[0, 1], [0, 2]]


def test_a_node_that_fails_its_check_is_excluded_for_the_job(make_run):
    run = make_run("cluster.spare_nodes=1", job=FakeJob())
    run.pool.sick_nodes[1] = "a GPU gave a wrong answer"
    state = run.control()
    assert (state.state, recoveries(state)) == ("completed", [("failed_check", "spare")])
    assert [(lost.node, lost.for_good) for lost in run.events(events.NodeLost)] == [(1, True)]


def test_a_check_that_every_node_fails_ends_the_run(make_run):
    run = make_run("cluster.spare_nodes=1", job=FakeJob())
    run.pool.sick_nodes |= {0: "no GPU", 1: "no GPU"}
    state = run.control()
    assert (state.state, state.recoveries, run.pool.trained) == ("failed", [], [])
    assert "Every node failed the quick check" in state.error


def test_a_preempted_run_begins_its_save_before_it_asks_slurm_and_then_requeues(make_run):
    job, was_draining = FakeJob(ending=events.Interrupted(cause="preemption")), []
    run = make_run(job=job)

    def ask():
        run.clock.run_generation()  # Slurm is slow, and the generation's thread goes on
        was_draining.append(any(call[0] == "save" for call in run.pool.workers.history))

    def preempt():
        job.on_question = ask
        run.sigterm()

    run.at_step(1, preempt)
    state = run.control()
    assert (state.state, recoveries(state)) == ("requeued", [("preemption", "requeue")])
    assert (was_draining, job.requeues) == ([True], 1)
    assert run.saved_steps() == run.pool.trained[-1:] != [4]


def test_a_preemption_stops_a_run_whose_allocation_cannot_be_asked_for_again(make_run):
    job = FakeJob(ending=events.Interrupted(cause="preemption"))
    run = make_run(job=job, batch=False)
    run.at_step(1, run.sigterm)
    assert (run.control().state, job.requeues) == ("stopped", 0)
    assert run.saved_steps() == run.pool.trained[-1:]


def test_the_last_save_is_made_before_the_time_limit(make_run):
    job = FakeJob(seconds=20)
    run = make_run("train.steps=1000", job=job)
    ends_at = run.clock.now() + 20
    job.on_question = lambda: setattr(job, "seconds", ends_at - run.clock.now())
    assert recoveries(run.control()) == [("time_limit", "requeue")]
    assert ends_at - 10 < run.clock.now() < ends_at - 5
    assert run.saved_steps()[-1] == run.pool.trained[-1]


@pytest.mark.parametrize(
    ("what", "ending", "saves"), [("stop", "stopped", True), ("cancel", "cancelled", False)]
)
def test_a_stop_saves_the_last_step_and_a_cancel_does_not_wait(make_run, what, ending, saves):
    run = make_run()
    run.at_step(1, partial(run.request, what))
    assert run.control().state == ending
    assert run.pool.trained[-1] < 4
    assert run.saved_steps() == (run.pool.trained[-1:] if saves else [])


def test_one_failed_save_leaves_no_checkpoint_and_stops_nothing(make_run):
    run = make_run()
    run.pool.unsavable_steps = {4}
    assert run.control().state == "completed"
    assert [failed.step for failed in run.events(events.CheckpointFailed)] == [4]
    assert [checkpoint.step for checkpoint in list_checkpoints(run.rundir)] == [8, 10]


@pytest.mark.parametrize(
    ("steps", "error"),
    [({10}, "The last step could not be saved"), ({4, 8, 10}, "3 saves in a row")],
)
def test_a_run_whose_work_cannot_be_saved_fails(make_run, steps, error):
    run = make_run()
    run.pool.unsavable_steps = steps
    state = run.control()
    assert state.state == "failed" and error in state.error and "No space left" in state.error


@pytest.mark.parametrize(("requeues", "ending"), [(0, "failed"), (1, "requeued")])
def test_a_fault_that_recurs_uses_up_the_restarts(make_run, requeues, ending):
    run = make_run("recovery.max_restarts=2", f"recovery.max_requeues={requeues}")
    run.at_step(7, *[partial(run.pool.kill_rank, rank % 2) for rank in range(9)])
    state = run.control()
    assert (state.state, len(run.events(events.Restarted))) == (ending, 2)
    assert requeues or "Gave up after 2 restart(s) and 0 requeue(s)" in state.error


def test_the_state_that_the_controller_keeps_is_that_of_its_journal(make_run):
    run = make_run()
    run.at_step(7, run.pool.kill_rank)
    read, kept = run.control(), run.context.state
    for name in ("state", "generations", "recoveries", "save_seconds"):
        assert getattr(kept, name) == getattr(read, name)


def test_a_slow_answer_from_slurm_is_not_taken_for_a_hang_of_the_workers(make_run):
    job = FakeJob()
    run = make_run("train.steps=500", "checkpoint.every_steps=null", job=job)

    def answer_after_a_minute():
        for _ in range(60 if run.pool.trained else 0):  # the workers train on meanwhile
            run.clock.seconds += 1
            run.pool.workers.work()
            run.clock.run_generation()
        asked_at.append(len(run.pool.trained))

    job.on_question, asked_at = answer_after_a_minute, []
    run.at_step(300, partial(run.request, "stop"))
    state = run.control()
    assert (state.state, state.recoveries) == ("stopped", [])
    assert max(asked_at) > 0
