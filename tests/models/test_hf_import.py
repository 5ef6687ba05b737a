"""`model.init_from` gives the model that transformers loads, or says what it cannot take."""

import pytest
import torch

from monarch_slurm import InputError
from tests.models.published import (
    TOKENS,
    edit_json,
    exported,
    imported,
    launch_of,
    publish,
    saved_run,
    theirs,
)

pytestmark = pytest.mark.slow
safetensors = pytest.importorskip("safetensors.torch")

BYTES = "data.tokenizer=bytes"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def change_tensors(folder, changes):
    """None removes a tensor."""
    tensors = safetensors.load((path := folder / "model.safetensors").read_bytes()) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.save_file(kept, path, {"format": "pt"})


def assert_goes_in_and_out_as(launch, expected):
    logits = expected(TOKENS).logits
    torch.testing.assert_close(imported(launch.stored)(TOKENS), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(theirs(exported(launch))(TOKENS).logits, logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda _: {}, True),
        (lambda embedding: {HEAD: embedding}, True),
        (lambda embedding: {HEAD: embedding, EMBEDDING: None}, True),
        (lambda embedding: {HEAD: embedding.flip(0)}, False),
        (lambda _: {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}, True),
    ],
)
def test_the_tensors_of_a_tied_model_are_used_as_transformers_does(tmp_path, change, is_tied):
    folder = publish(tmp_path / "model", tie_word_embeddings=True)
    change_tensors(folder, change(theirs(folder).lm_head.weight.detach().clone()))
    launch = launch_of(tmp_path, folder, BYTES)
    assert launch.stored.recipe.model.tie_embeddings == is_tied
    assert_goes_in_and_out_as(launch, theirs(folder))
    assert launch_of(tmp_path, folder, BYTES).stored.recipe.model == launch.stored.recipe.model


@pytest.mark.parametrize(
    "name",
    ["model.layers.0.self_attn.q_proj.bias", "model.layers.1.mlp.up_proj.weight", "score.weight"],
)
def test_a_tensor_that_has_no_place_is_refused_by_name(tmp_path, name):
    change_tensors(folder := publish(tmp_path / "model"), {name: torch.ones(32)})
    with pytest.raises(InputError, match=f"has {name}, for which"):
        launch_of(tmp_path, folder, BYTES)


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    (publish(tmp_path / "model") / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="merge_and_unload"):
        launch_of(tmp_path, tmp_path / "model", BYTES)


SCALED = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED |= {"rope_theta": 500.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ("model.dim=32 model.kv_heads=4 model.head_dim=8", {}),
        # This is also the key's default, and so shows that being set is what counts.
        ("model.rope_theta=10000", {"rope_parameters": {"rope_theta": 10000.0}}),
        ("model.rope_factor=4 model.rope_original_len=16", {"rope_parameters": SCALED}),
        ("model.norm_eps=0.01", {"rms_norm_eps": 0.01}),
    ],
)
def test_model_keys_beside_init_from_are_applied(tmp_path, settings, fields):
    folder = publish(tmp_path / "model", rope_theta=500.0)
    launch = launch_of(tmp_path, folder, BYTES, *settings.split())
    edit_json(folder / "config.json", **fields)
    assert_goes_in_and_out_as(launch, theirs(folder))


def test_a_tied_model_can_be_untied(tmp_path):
    folder = publish(tmp_path / "model", tie_word_embeddings=True)
    launch = launch_of(tmp_path, folder, BYTES, "model.tie_embeddings=false")
    assert_goes_in_and_out_as(launch, theirs(folder))
    assert not theirs(tmp_path / "out").config.tie_word_embeddings


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.layers=8", "model.layers is 8, but it has 1"),
        ("model.vocab_size=512", "model.vocab_size is 512, but it has 300"),
        ("model.tie_embeddings=true", "model.tie_embeddings is True, but it has False"),
    ],
)
def test_model_keys_that_the_weights_do_not_fit_are_refused(tmp_path, setting, message):
    with pytest.raises(InputError, match=message):
        launch_of(tmp_path, publish(tmp_path / "model"), BYTES, setting)


def test_a_model_key_cannot_change_when_the_run_resumes(tmp_path):
    saved_run(launch_of(tmp_path, publish(tmp_path / "model"), BYTES, "model.rope_theta=7"))
    with pytest.raises(InputError, match=r"model.rope_theta was 7.0 and is now 8.0"):
        launch_of(tmp_path, tmp_path / "model", BYTES, "model.rope_theta=8")
