"""Published models are fine-tuned with LoRA through a kill, and load in peft and transformers."""

import json

import pytest
import torch

from monarch_slurm import load_recipe
from monarch_slurm.launch.preflight import check_launch
from tests.support.hf_reference import load_plainly, validation_loss

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.long]

RECIPE = {
    "model": {"seq_len": 64},
    "lora": {"rank": 8, "dropout": 0.05},
    "data": {"files": ["${python_stdlib:}/asyncio/base_events.py"], "validation_fraction": 0.02},
    "train": {"steps": 8, "global_batch": 4, "sample_tokens": 0},
    "optimizer": {"lr": 1e-3, "warmup_steps": 1},
    "checkpoint": {"every_steps": 4},
    "cluster": {"device": "cpu", "nodes": 2, "procs_per_node": 1, "threads_per_proc": 1},
    "recovery": {"heartbeat_timeout": 30},
}


@pytest.mark.parametrize(
    ("name", "restarts", "action"),
    [
        ("openai-community/gpt2", 0, "requeue"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 3, "restart"),
    ],
)
def test_lora_through_a_kill_gains_on_held_out_text_and_loads(job, name, restarts, action):
    peft = pytest.importorskip("peft")
    job.recipe = job.folder / "recipe.yaml"
    job.recipe.write_text(json.dumps(RECIPE))
    job.overrides = [f"run.dir={job.dir}", f"model.init_from={name}"]
    job.overrides += [f"recovery.max_restarts={restarts}"]
    check_launch(load_recipe(job.recipe, job.overrides), 2)  # downloads, as the cluster is offline
    job.env["HF_HUB_OFFLINE"] = "1"
    job.plant(hold_at=6)
    job.submit()
    job.cluster.kill(job.wait_until_held(4)["workers"][1])
    job.release()
    status = job.finish()
    assert status["state"] == "completed"
    assert [recovery["action"] for recovery in status["recoveries"]] == [action]

    base, (first, *_, last) = load_plainly(name), job.curve("validation/loss")
    assert first == (0, pytest.approx(validation_loss(base, job.dir), abs=1e-4))
    assert last[1] < first[1] - 0.05, (first, last)
    saved = sum(file.stat().st_size for file in job.checkpoint().iterdir())
    assert saved < 0.05 * 3 * base.get_memory_footprint()  # A full one has two moments as well.

    merged, adapter = job.folder / "merged", job.folder / "adapter"
    for arguments in ([merged], [adapter, "--adapter"]):
        result = job.cli("checkpoint", "export", job.dir, *arguments)
        assert result.returncode == 0, result.stderr
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    for model in (load_plainly(merged), adapted):
        assert validation_loss(model, job.dir) == pytest.approx(last[1], abs=1e-4)
    print(f"{name}: held-out loss {first[1]:.3f} to {last[1]:.3f}, checkpoint of {saved:,} bytes")
