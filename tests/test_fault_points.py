import re

import pytest

from monarch_slurm import fault_points
from monarch_slurm.fault_points import FaultPoint, plant, reach
from tests.support.runs import REPOSITORY


def test_the_source_reaches_every_point():
    source = "".join(path.read_text() for path in (REPOSITORY / "monarch_slurm").rglob("*.py"))
    assert set(re.findall(r"\breach\(\s*FaultPoint\.(\w+)", source)) == set(FaultPoint.__members__)


def test_hooks_run_in_order_and_only_at_their_point(monkeypatch):
    monkeypatch.setattr(fault_points, "_hooks", {})
    calls = []
    plant(FaultPoint.STEP_START, lambda *details: calls.append(("first", *details)))
    plant(FaultPoint.STEP_START, lambda *details: calls.append(("second", *details)))
    reach(FaultPoint.STEP_END, "engine", 1, {})
    reach(FaultPoint.STEP_START, "engine", 2)
    assert calls == [("first", "engine", 2), ("second", "engine", 2)]


def test_a_point_that_does_not_exist_cannot_be_planted():
    with pytest.raises(ValueError, match="not a valid FaultPoint"):
        plant("STEP_START", print)
