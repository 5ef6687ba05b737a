"""How long a silence must last to count as a hang."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from monarch_slurm import Recipe
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.controller.context import GenerationView, StepStatus
from monarch_slurm.controller.monitors.hangs import HangMonitor
from monarch_slurm.controller.timing import Timeouts
from monarch_slurm.recipe.schema import RecoverySection
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events, journal
from tests.controller.fakes import FakeClock

VIEW = GenerationView(name="generation1", rundir=None, began=0, members=[0], host_names={})
CALM = {"first_step": 0, "heard_at": 0, "longest_pause": 0.5, "first_step_seconds": 0.5}


def context_with(save_seconds, last_hang=None, hang_timeout=None):
    return SimpleNamespace(
        recipe=Recipe(recovery=RecoverySection(hang_timeout=hang_timeout)),
        state=SimpleNamespace(save_seconds=save_seconds, last_hang=last_hang),
        pool=SimpleNamespace(hub=SimpleNamespace(overdue=set), ask_agents=lambda *_: {}),
        clock=FakeClock(),
        timeouts=Timeouts(),
    )


def limit(*, step=5, reads_checkpoint=False, regroup_seconds=None, **measured):
    """The limit in a generation that began at step 0, after starts of 2 s and saves of 100 s."""
    monitor = HangMonitor(context := context_with([100]), lambda step: False)
    monitor.note_first_step(replace(VIEW, placed_at=context.clock.now() - 2))
    steps = StepStatus(position=Position(step=step), **CALM | measured)
    view = replace(VIEW, reads_checkpoint=reads_checkpoint, regroup_seconds=regroup_seconds)
    return monitor.silence_and_limit(replace(view, steps=steps))[1]


@pytest.mark.parametrize(
    ("situation", "seconds"),
    [
        ({}, 30),
        ({"longest_pause": 0, "first_step_seconds": 40}, 400),
        ({"longest_pause": 8, "first_step_seconds": 200}, 80),
        ({"is_validating": True, "longest_validation": 0}, 1830),
        ({"is_validating": True, "longest_validation": 50}, 180),
        ({"saving_since": 1}, 330),
        ({"step": 0}, 120),
        ({"step": 0, "saving_since": 1}, 420),
        ({"step": 0, "reads_checkpoint": True}, 720),
        ({"step": 0, "regroup_seconds": 60}, 60),
        ({"regroup_seconds": 60}, 30),
    ],
)
def test_deadlines_follow_what_was_measured(situation, seconds):
    assert limit(**situation) == seconds


class Stalled(HangMonitor):
    """Watches a generation of quick steps that has reached step 5. It has no workers to ask."""

    def __init__(self, last_hang=None, hang_timeout=None, is_last_try=False):
        super().__init__(context_with([1], last_hang, hang_timeout), lambda step: is_last_try)

    def _diagnose(self, view, silence):
        return events.Failed(cause="hang", step=5, detail="")

    def _keep_stacks(self, view):
        return ""

    def after_silence(self, seconds, saving=None):
        now = self._clock.now()
        times = {"heard_at": now - seconds, "saving_since": saving and now - saving}
        steps = StepStatus(position=Position(step=5), **CALM | times)
        return self.poll(replace(VIEW, taken_at=now, steps=steps))


@pytest.mark.parametrize(
    ("hang_timeout", "limits"), [(None, [30, 120, 480, 1920, 3600, 3600]), (5, [5, 20, 80])]
)
def test_the_limit_grows_while_a_hang_recurs_across_requeues(hang_timeout, limits):
    state = RunState(journal.NOTHING)
    for seconds in limits:
        monitor = Stalled(state.last_hang, hang_timeout)
        assert monitor.after_silence(0.9 * seconds) is None
        hang = monitor.after_silence(1.05 * seconds)
        assert bool(hang.signature) == (seconds > 1800)
        started = events.JobStarted(host="h", pid=1, process_started=0, nodes=1)
        for event in (replace(hang, waited=seconds), events.Requeued(), started):
            state.apply(1, event)


def test_the_limit_returns_a_minute_after_the_slow_step():
    monitor = Stalled(events.Failed(cause="hang", step=4, detail="", waited=30))
    assert monitor.after_silence(110) is None
    assert monitor.after_silence(100) is None  # the latest report came 10 s after the first
    assert monitor.after_silence(40).waited == pytest.approx(40, abs=5)


def test_an_estimated_limit_does_not_end_a_run():
    assert Stalled(is_last_try=True).after_silence(3000) is None
    assert Stalled(is_last_try=True).after_silence(3700)
    assert Stalled(hang_timeout=5, is_last_try=True).after_silence(6)


def test_a_slow_save_gets_longer_too():
    hang = Stalled().after_silence(0, saving=700)
    assert "A save has taken 700 s" in hang.detail
    assert Stalled(hang).after_silence(0, saving=2000) is None
