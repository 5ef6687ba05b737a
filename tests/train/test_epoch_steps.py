"""Steps on packed conversations, and the last step of `train.epochs`."""

import pytest

from monarch_slurm.checkpoint.manifest import Position
from tests.data.inputs import json_lines, save_tokenizer, write
from tests.data.test_packing import talks
from tests.train.test_phase_steps import TASK, trained
from tests.train.test_step import engine_for  # noqa: F401 - a fixture

pytestmark = pytest.mark.slow


def test_packing_changes_neither_the_loss_nor_the_gradient(engine_for, tmp_path):  # noqa: F811
    chat = [
        f"data.files={write(tmp_path / 'train.jsonl', json_lines(talks(20), 'messages'))}",
        f"data.validation_files={write(tmp_path / 'v.jsonl', json_lines(talks(3, 1), 'messages'))}",
        f"data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')}",
        *("data.format=chat", "model.seq_len=128", "train.epochs=1", "train.global_batch=32"),
    ]
    found, rows = [], []
    for pack in (False, True):
        engine = engine_for(*chat, f"data.pack={pack}")
        _, (step,), end = trained(engine, Position(), engine.recipe.train.steps)
        tokens = step.scalars["performance/tokens_per_second"] * step.seconds
        figures = [step.scalars[f"train/{name}"] for name in ("loss", "grad_norm", "epoch")]
        found.append([*figures, tokens, engine.validate()[0]["loss"]])
        rows.append(end.samples)
    assert rows[0] == 20 > 2 * rows[1]
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_a_task_ends_on_a_short_batch_and_logs_its_epoch(engine_for):  # noqa: F811
    engine = engine_for(TASK, "data.validation_fraction=0.995", "train.epochs=2.5")
    passes, steps, end = trained(engine, Position(), engine.recipe.train.steps)
    assert [numbers for numbers, _ in passes] == [range(24), range(24, 48), range(48, 50)]
    assert [step.scalars["train/epoch"] for step in steps] == [1.2, 2.4, 2.5]
    assert end.samples == 50
