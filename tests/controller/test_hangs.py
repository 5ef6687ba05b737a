import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from monarch_slurm import Recipe
from monarch_slurm.controller.monitors.hangs import HangMonitor
from monarch_slurm.recipe.schema import RecoverySection
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events, journal


def limit(*, step=5, reads_checkpoint=False, regroup_seconds=None, **measured):
    """Of a generation that began at step 0, after starts of 2 s and saves of 100 s."""
    calm = {
        "profiling": SimpleNamespace(is_on=False),
        "longest_pause": 0.5,
        "first_step_seconds": 0.5,
        "is_validating": False,
        "save_age": 0,
    }
    leases = SimpleNamespace(
        position=SimpleNamespace(step=step),
        first_step=0,
        heard_at=time.monotonic(),
        **calm | measured,
    )
    generation = SimpleNamespace(
        leases=leases,
        members=[0],
        reads_checkpoint=reads_checkpoint,
        regroup_seconds=regroup_seconds,
        has_unknown_pauses=False,
        unled_silence=lambda: None,
    )
    known = SimpleNamespace(start_seconds={1: 2}, save_seconds=[100])
    setting = SimpleNamespace(known=known, stored=SimpleNamespace(recipe=Recipe()))
    return HangMonitor(setting, generation, lambda: False)._silence_and_limit()[1]


@pytest.mark.parametrize(
    ("situation", "seconds"),
    [
        ({}, 30),
        ({"longest_pause": 0, "first_step_seconds": 40}, 400),
        ({"longest_pause": 8, "first_step_seconds": 200}, 80),
        ({"is_validating": True, "longest_validation": 0}, 1830),
        ({"is_validating": True, "longest_validation": 50}, 180),
        ({"save_age": 1}, 330),
        ({"step": 0}, 120),
        ({"step": 0, "save_age": 1}, 420),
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
        self.leases = SimpleNamespace(
            position=SimpleNamespace(step=5),
            first_step=0,
            profiling=SimpleNamespace(is_on=False),
            longest_pause=0.5,
            is_validating=False,
            save_age=0,
        )
        generation = SimpleNamespace(
            leases=self.leases,
            step=5,
            members=[0],
            procs=None,
            has_unknown_pauses=False,
            unled_silence=lambda: None,
        )
        setting = SimpleNamespace(
            known=SimpleNamespace(save_seconds=[1], last_hang=last_hang),
            stored=SimpleNamespace(
                recipe=Recipe(recovery=RecoverySection(hang_timeout=hang_timeout))
            ),
            hub=SimpleNamespace(overdue=set),
        )
        super().__init__(setting, generation, lambda: is_last_try)

    def _diagnose(self, silence):
        return events.Failed(cause="hang", step=5, detail="")

    def _keep_stacks(self):
        return ""

    def after_silence(self, seconds):
        self.leases.heard_at = time.monotonic() - seconds
        return self.check()


@pytest.mark.parametrize(
    ("hang_timeout", "limits"), [(None, [30, 120, 480, 1920, 3600, 3600]), (5, [5, 20, 80])]
)
def test_the_limit_grows_while_a_hang_recurs_across_requeues(hang_timeout, limits):
    history = RunState(journal.NOTHING)
    for seconds in limits:
        watchdog = Stalled(history.last_hang, hang_timeout)
        assert watchdog.after_silence(0.9 * seconds) is None
        hang = watchdog.after_silence(1.05 * seconds)
        assert bool(hang.signature) == (seconds > 1800)
        started = events.JobStarted(host="h", pid=1, process_started=0, nodes=1)
        for event in (replace(hang, waited=seconds), events.Requeued(), started):
            history.apply(1, event)


def test_the_limit_returns_a_minute_after_the_slow_step():
    watchdog = Stalled(events.Failed(cause="hang", step=4, detail="", waited=30))
    assert watchdog.after_silence(110) is None
    assert watchdog.after_silence(100) is None  # the latest report came 10 s after the first
    assert watchdog.after_silence(40).waited == pytest.approx(40, abs=5)


def test_an_estimated_limit_does_not_end_a_run():
    assert Stalled(is_last_try=True).after_silence(3000) is None
    assert Stalled(is_last_try=True).after_silence(3700)
    assert Stalled(hang_timeout=5, is_last_try=True).after_silence(6)


def test_a_slow_save_gets_longer_too():
    first = Stalled()
    first.leases.save_age = 700
    second = Stalled(hang := first.after_silence(0))
    second.leases.save_age = 2000
    assert "A save has taken 700 s" in hang.detail and second.after_silence(0) is None
