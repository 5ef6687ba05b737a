import json
import os
import signal

import pytest
import torch

from monarch_slurm import InputError, load_recipe
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models import hf_export
from monarch_slurm.rundir import RunDir
from tests.models.published import FINE_TUNE, imported, launch_of, theirs
from tests.support.reference import read_run
from tests.support.runs import REPOSITORY, Experiment

transformers = pytest.importorskip("transformers")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "rope_theta": 500.0,
    "rope_scaling": SCALING | {"original_max_position_embeddings": 32},
}


@torch.no_grad()
def their_validation_loss(folder, run):
    _, samples = read_run(run)
    tokens = torch.from_numpy(samples.validation(range(samples.validation_count)).tokens)
    return theirs(folder)(tokens, labels=tokens).loss.item()


@pytest.fixture
def published(tmp_path):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(CONFIG))
    model.to(torch.bfloat16).save_pretrained(tmp_path / "model", max_shard_size="20KB")
    return tmp_path / "model"


@pytest.mark.slow
def test_a_sharded_folder_with_llama_3_scaling_gives_their_logits(tmp_path, published):
    assert len(list(published.glob("*.safetensors"))) > 2
    stored = launch_of(tmp_path, published, "data.tokenizer=bytes").stored
    tokens = torch.arange(128).view(2, 64)
    expected = theirs(published)(tokens).logits
    torch.testing.assert_close(imported(stored)(tokens), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "has the architecture GPT2"),
        ({"attention_bias": True}, "has attention_bias=True"),
        ({"rope_scaling": {"type": "yarn"}}, "has yarn RoPE scaling"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"attention_dropout": 0.1}, "has attention_dropout=0.1"),
        ({"partial_rotary_factor": 0.5}, "has partial_rotary_factor=0.5"),
        ({"hidden_size": "32"}, "bad value"),
        ({"num_attention_heads": 0}, "model.heads must be at least 1"),
        ({}, "has no model.safetensors"),
    ],
)
def test_what_our_llama_does_not_support_is_refused_by_name(tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | change))
    with pytest.raises(InputError, match=message):
        launch_of(tmp_path, tmp_path, "model.name=llama")


@pytest.mark.slow
def test_weights_that_do_not_belong_to_the_config_are_refused(tmp_path, published):
    (published / "config.json").write_text(json.dumps(CONFIG | {"intermediate_size": 64}))
    with pytest.raises(InputError, match=r"gate_proj.weight of shape \[64, 32\]"):
        launch_of(tmp_path, published)
    os.truncate(max(published.glob("*.safetensors")), 100)
    with pytest.raises(InputError, match="Download it again"):
        launch_of(tmp_path, published)


@pytest.mark.slow
def test_an_export_can_be_imported_in_parts_and_resumed_without_its_source(tmp_path, monkeypatch):
    settings = [
        "train.steps=5",
        "train.eval_every=1",
        "model.rope_factor=4",
        "model.rope_original_len=8",
    ]
    first = Experiment(tmp_path / "first", *settings)
    assert first.run("cluster.procs_per_node=1", "model.dim=48").returncode == 0
    monkeypatch.setattr(hf_export, "FILE_BYTES", 50_000)
    hf_export.export(RunDir(first.dir), first.checkpoint(), out := tmp_path / "out", "fp32")
    assert len(list(out.glob("*.safetensors"))) > 2
    reported = first.status()["validation_loss"]
    assert their_validation_loss(out, first.dir) == pytest.approx(reported, abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("é!") == list("é!".encode())
    refused = first.cli("checkpoint", "export", first.dir, out)
    assert (refused.returncode, "would be overwritten" in refused.stderr) == (2, True)

    settings = [f"model.init_from={out}", "data.tokenizer=bytes"]
    second = Experiment(tmp_path / "second", *settings, "parallel.tensor=2", recipe=FINE_TUNE)
    assert second.run("cluster.procs_per_node=4", "train.steps=1").returncode == 0
    assert second.curve("validation/loss")[0] == (0, pytest.approx(reported, abs=1e-5))
    out.rename(tmp_path / "gone")
    resumed = check_launch(load_recipe(FINE_TUNE, second.overrides), 1).stored
    assert (resumed.recipe.model.dim, resumed.weights) == (48, None)


@pytest.mark.slow
@pytest.mark.long
def test_smollm2_goes_in_is_fine_tuned_through_a_kill_and_comes_out(tmp_path):
    settings = ["model.seq_len=32", "train.global_batch=2", "train.eval_samples=4", "train.steps=3"]
    settings += ["train.sample_tokens=2", "cluster.procs_per_node=2", "cluster.device=cpu"]
    settings += ["recovery.snapshots=false", "checkpoint.every_steps=2"]
    recipe = REPOSITORY / "recipes/smollm2_finetune.yaml"
    run = Experiment(tmp_path, *settings, recipe=recipe)
    stored = check_launch(load_recipe(recipe, run.overrides), 1).stored
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)("It was a dark night.").input_ids
    with torch.no_grad():
        ours, expected = imported(stored)(batch := torch.tensor([tokens])), theirs(SMOLLM2)(batch)
    torch.testing.assert_close(ours, expected.logits, atol=1e-4, rtol=0)

    run.plant(hold_at=3)
    run.overrides += ["env.HF_HUB_OFFLINE=1", f"env.HF_HOME={tmp_path}/empty"]
    process = run.start()
    os.kill(run.wait_until_held(2)["workers"][1]["pid"], signal.SIGKILL)
    run.release()
    assert process.wait(300) == 0, run.output.read_text()
    status = run.status()
    assert [recovery["action"] for recovery in status["recoveries"]] == ["restart"]
    out = tmp_path / "out"
    assert run.cli("checkpoint", "export", run.dir, out).returncode == 0
    assert their_validation_loss(out, run.dir) == pytest.approx(status["validation_loss"], abs=1e-4)
    before = run.curve("validation/loss")[0]
    assert before[0] == 0 and before[1] > status["validation_loss"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer("It was a dark night.").input_ids == tokens and tokenizer.chat_template
