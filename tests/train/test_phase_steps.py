"""The loop across phases: which samples it asks for, from wherever it resumes."""

import pytest

from monarch_slurm.checkpoint.manifest import Manifest, Position
from monarch_slurm.train.metrics import AsyncMetrics
from monarch_slurm.train.step import TrainEngine
from monarch_slurm.worker.step_loop import StepLoop
from tests.support.runs import REPOSITORY
from tests.train.test_step import engine_for  # noqa: F401 - a fixture

pytestmark = pytest.mark.slow

PHASES = ["train.global_batch=2", "phases.3.global_batch=5", "phases.4.skip_samples=100"]
MIXTURE = f"phases.5.mixture={{{REPOSITORY}/LICENSE: 1, {REPOSITORY}/README.md: 2}}"
TASK = f"run.task={REPOSITORY}/recipes/examples/shapes.py:Shapes"


def trained(engine, position, last_step, skipped=frozenset()):
    """The numbers and the content of each pass, each step's figures, and the end."""
    passes, reports = [], []

    def read(step):
        for micro_batch in TrainEngine.read(engine, step):
            passes.append((micro_batch.numbers, micro_batch.inputs))
            yield micro_batch

    engine.read = read
    loop = StepLoop(engine, position, skipped, None, reports.append)
    loop.train(last_step)
    end = loop.finish()
    return passes, [step for report in reports for step in report.steps], end


@pytest.mark.parametrize("kind", [MIXTURE, TASK], ids=["language", "task"])
def test_steps_follow_the_phases_while_unread_or_skipped(engine_for, monkeypatch, kind):  # noqa: F811
    monkeypatch.setattr(AsyncMetrics, "is_ready", lambda _: False)
    engine = engine_for(*PHASES, kind)
    passes, steps, end = trained(engine, Position(), 5)
    batches = [range(2), range(2, 4), range(4, 9), range(109, 114), range(114, 119)]
    assert [numbers for numbers, _ in passes] == batches
    assert [step.scalars["train/global_batch"] for step in steps] == [2, 2, 5, 5, 5]
    if kind == MIXTURE:
        rates = [step.scalars["performance/tokens_per_second"] * step.seconds for step in steps]
        assert rates == pytest.approx([32, 32, 80, 80, 80])
    passes, _, after_skipping = trained(engine, Position(step=2, samples=4), 5, {4})
    assert [numbers for numbers, _ in passes] == [batches[2], batches[4]]
    assert after_skipping.samples == end.samples == 119


def test_a_run_begun_from_another_with_other_batches_loses_no_sample(engine_for, tmp_path):  # noqa: F811
    def tokens(passes):
        return [row for _, batch in passes for row in batch["tokens"].tolist()]

    parent = engine_for(*PHASES, MIXTURE)
    Manifest(trained(parent, Position(), 6)[2], []).write(tmp_path)
    position = Manifest.read(tmp_path).position
    onward = tokens(trained(parent, position, 9)[0])
    passes, steps, _ = trained(engine_for("train.global_batch=3", MIXTURE), position, 11)
    assert tokens(passes) == onward and len(onward) == 15
    assert steps[0].scalars["train/global_batch"] == 3
    _, [step], _ = trained(engine_for(), Position(), 1)
    assert "train/global_batch" not in step.scalars
