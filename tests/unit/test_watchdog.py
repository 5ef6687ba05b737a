import time
from types import SimpleNamespace

import pytest

from monarch_slurm import Recipe
from monarch_slurm.controller.watchdog import Watchdog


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
    return Watchdog(setting, generation)._silence_and_limit()[1]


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
