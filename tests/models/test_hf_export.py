"""An export means what was trained, to old and new transformers, and is whole or absent."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from monarch_slurm.data.tokenizer import load_tokenizer
from tests.data.inputs import json_lines, save_tokenizer, turns, write
from tests.models.published import (
    TOKENS,
    edit_json,
    exported,
    imported,
    launch_of,
    publish,
    saved_run,
    theirs,
    transformers,
)
from tests.support.runs import cli

pytestmark = pytest.mark.slow

BEGIN, END = 0, 1  # the ids of <s> and </s>; the chat template ends turns with the second
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 32}


def chat_launch(tmp_path, tokenizer_config=(), **fields):
    """As with many base models, the tokenizer's own EOS is not the token that ends a turn."""
    tokenizer = save_tokenizer(tmp_path / "tokenizer", eos_token="<s>", **dict(tokenizer_config))
    data = write(tmp_path / "chat.jsonl", json_lines([turns("the", "king")] * 40, "messages"))
    folder = publish(tmp_path / "model", **fields)
    settings = [f"data.tokenizer={tokenizer}", f"data.files={data}", "model.seq_len=64"]
    return launch_of(tmp_path, folder, "data.format=chat", *settings)


def generated(model, token):
    """What `generate` gives if the model always wants to say `token`."""
    prompt, bias = torch.tensor([[5, 6]]), {(token,): 1000.0}
    return model.generate(prompt, max_new_tokens=3, sequence_bias=bias)[0, 2:].tolist()


def test_generation_stops_at_the_end_of_a_turn_and_not_at_the_bases_old_id(tmp_path):
    model = theirs(exported(chat_launch(tmp_path, eos_token_id=77)))
    assert generated(model, END) == [END]
    assert generated(model, 77) == [77] * 3  # ordinary text to this tokenizer
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [END, BEGIN]


def test_a_model_trained_on_text_stops_at_the_end_of_a_document_and_keeps_its_settings(tmp_path):
    folder = publish(tmp_path / "model", eos_token_id=BEGIN)
    edit_json(folder / "generation_config.json", repetition_penalty=1.1)
    data = write(tmp_path / "text.jsonl", json_lines(["the king shall speak"] * 200))
    settings = [f"data.tokenizer={save_tokenizer(tmp_path / 'tokenizer')}", f"data.files={data}"]
    config = theirs(exported(launch_of(tmp_path, folder, *settings))).generation_config
    assert (config.eos_token_id, config.repetition_penalty) == ([END, BEGIN], 1.1)


def test_rope_is_written_in_the_keys_that_transformers_4_reads(tmp_path):
    out = exported(chat_launch(tmp_path, rope_theta=500.0, rope_scaling=dict(ROPE)))
    assert "rope_parameters" in json.loads((tmp_path / "model/config.json").read_text())
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (500.0, ROPE)
    assert "rope_parameters" not in config


DESCRIBE = """
import json, sys
sys.modules["kernels"] = None  # an optional library, whose new releases need a new hub client
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
inputs = tokenizer(sys.argv[2], return_tensors="pt")
model.generate(**inputs, max_new_tokens=1)
print(json.dumps({
    "version": transformers.__version__,
    "ids": inputs.input_ids[0].tolist(),
    "chat": tokenizer.apply_chat_template([{"role": "user", "content": "O"}], tokenize=False),
    "ends": model.generation_config.eos_token_id,
    "logits": model(torch.arange(128).view(2, 64)).logits.tolist(),
}))
"""


@pytest.mark.long
def test_transformers_4_55_reads_the_same_model_and_tokenizer(tmp_path):
    old = ["transformers==4.55.4", "tokenizers==0.21.4", "huggingface_hub==0.34.4"]
    old += ["requests", "urllib3", "charset_normalizer", "idna", "certifi"]
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target"]
    subprocess.run([*pip, tmp_path / "old", *old], check=True)
    # transformers 5 saves these values, and transformers 4 fails on them.
    config = {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["</s>"]}
    launch = chat_launch(tmp_path, config, rope_theta=500.0, rope_scaling=dict(ROPE))
    out, text = exported(launch), "the king</s> shall 42"
    said = subprocess.check_output(
        [sys.executable, "-c", DESCRIBE, out, text],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}/old"},
    )
    found = json.loads(said)
    logits = torch.tensor(found.pop("logits"))
    torch.testing.assert_close(logits, imported(launch.stored)(TOKENS), atol=1e-4, rtol=0)
    ids = load_tokenizer(launch.stored.corpus, launch.rundir.inputs).encode(text)
    assert transformers.AutoTokenizer.from_pretrained(out)(text).input_ids == ids
    chat = "<s>user\nO</s>\n"
    assert found == {"version": "4.55.4", "ids": ids, "chat": chat, "ends": [END, BEGIN]}


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "TokenizersBackend"])
def test_the_exported_tokenizer_gives_the_ids_of_training(tmp_path, named):
    config = {"tokenizer_class": named, "add_bos_token": False, "add_eos_token": True}
    tokenizer = save_tokenizer(tmp_path / "tokenizer", spaces_first=True, **config)
    data = write(tmp_path / "text.jsonl", json_lines([text := "the king shall speak"] * 200))
    settings = [f"data.tokenizer={tokenizer}", f"data.files={data}"]
    out = exported(launch := launch_of(tmp_path, publish(tmp_path / "model"), *settings))
    trained = load_tokenizer(launch.stored.corpus, launch.rundir.inputs).encode(text)
    assert transformers.AutoTokenizer.from_pretrained(out)(text).input_ids == trained
    written = json.loads((out / "tokenizer_config.json").read_text())
    assert written["tokenizer_class"] == "PreTrainedTokenizerFast"  # which transformers 4 knows too


HELD_EXPORT = """
import signal, sys
import safetensors.torch
from monarch_slurm.cli import main

def save_and_hold(*arguments, save=safetensors.torch.save_file):
    save(*arguments)
    print(arguments[1], flush=True)
    sys.stdin.read()

safetensors.torch.save_file = save_and_hold
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.long)]
)
def test_a_terminated_export_leaves_nothing_behind(tmp_path, number):
    launch = launch_of(tmp_path, publish(tmp_path / "model"), "data.tokenizer=bytes")
    saved_run(launch)
    launch.claim()
    (exports := tmp_path / "exports").mkdir()
    arguments = ["checkpoint", "export", launch.rundir.path, exports / "new/model"]
    command = [sys.executable, "-c", HELD_EXPORT, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        weights = process.stdout.readline().decode().strip()
        assert weights in map(str, exports.rglob("*"))
        process.send_signal(number)
        assert process.wait(120) in (128 + number, -number)
    if number == signal.SIGKILL:  # which no process can answer, so the next export cleans up
        assert cli(*arguments).returncode == 0
        assert os.listdir(exports) == ["new"]
    else:
        assert os.listdir(exports) == []
