"""Which part of a script's time counts as its rank's own."""

import pytest
import torch

from monarch_slurm.train.metrics import HostClock
from monarch_slurm.worker.script_timing import ScriptTimer


@pytest.mark.parametrize("passes", [1, 3])
def test_waits_for_other_ranks_and_the_time_between_steps_are_left_out(monkeypatch, passes):
    now = [0.0]
    monkeypatch.setattr(HostClock, "__call__", lambda _: now[0])
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    timer = ScriptTimer([model], torch.device("cpu"))
    assert timer.take_typical_times() is None
    for _ in range(8):
        timer.begin_step()
        for _ in range(passes):
            now[0] += 2  # loading and computing
            model(torch.ones(2)).sum().backward()
            now[0] += 100  # DDP waits for the other ranks
        optimizer.step()
        now[0] += 1  # logging
        timer.end_step()
        now[0] += 1000  # a snapshot
    assert timer.take_typical_times().total == 3
    timer.stop()
