"""When the last save of a job begins."""

from monarch_slurm.controller.monitors.preemption import save_margin


def test_the_margin_before_the_time_limit_follows_the_save_time():
    day = 86400
    assert save_margin([1], 1, day) < 20
    assert 200 < save_margin([100], 1, day) < 400
    assert save_margin([], 1, day) > 600
    assert save_margin([100], 1, 60) == 30
