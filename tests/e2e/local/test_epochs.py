import os
import signal

import pytest

from tests.data.inputs import json_lines, save_tokenizer, write
from tests.data.test_packing import talks
from tests.support.runs import Experiment, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize("strategy", ["fsdp", "diloco"])
def test_a_packed_run_is_killed_and_extended_without_changing_its_result(
    experiment, tmp_path, strategy
):
    settings = [
        f"data.files={write(tmp_path / 'train.jsonl', json_lines(talks(100), 'messages'))}",
        f"data.validation_files={write(tmp_path / 'v.jsonl', json_lines(talks(5, 1), 'messages'))}",
        f"data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')}",
        *("data.format=chat", "data.pack=true", "data.validation_fraction=0", "model.seq_len=128"),
        *("train.epochs=1", "train.global_batch=5", "checkpoint.every_steps=4"),
        *(f"parallel.strategy={strategy}", "recovery.scope=job", "recovery.snapshots=false"),
        *(["parallel.shard=1"] if strategy == "diloco" else []),
    ]
    calm = Experiment(tmp_path / "calm", *settings)
    try:
        assert (result := calm.run()).returncode == 0, result.stderr
        first_end = calm.status()["steps"]
        assert (result := calm.cli("resume", calm.dir, "train.epochs=2")).returncode == 0, result
    finally:
        calm.close()
    epochs = dict(calm.curve("train/epoch"))
    assert (epochs[first_end], epochs[2 * first_end], len(epochs)) == (1, 2, 2 * first_end)
    assert epochs[first_end] - epochs[first_end - 1] < 0.9 * epochs[1], "no batch was short"
    assert [step for step, _ in calm.curve("validation/loss")] == [first_end, 2 * first_end]

    experiment.plant(pause_at=[first_end, 2 * first_end])
    for count, step in enumerate((first_end, 2 * first_end), start=1):
        process = experiment.start(*settings, f"train.epochs={count}")
        wait_until((experiment.folder / f"paused-{step}").exists)
        experiment.wait_for("CheckpointCommitted", step=(step - 1) // 4 * 4)
        os.kill(experiment.status()["workers"][1]["pid"], signal.SIGKILL)
        experiment.go_on(step)
        assert process.wait(300) == 0, experiment.output.read_text()
    assert len(experiment.events("GenerationStarted")) == 4
    experiment.assert_same_result_as(calm)
