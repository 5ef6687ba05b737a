"""A launch resolves a model of transformers with the user's changes, or refuses it by name."""

import json
import shutil
import sys
from argparse import Namespace

import pytest
import torch

from monarch_slurm import InputError, load_recipe
from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.cli.checkpoint import checkpoint_export
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.models.hf_export import export
from monarch_slurm.models.hf_import import with_imported_model
from monarch_slurm.parallel.mesh import build_mesh
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.step import build_model
from tests.models.published import FINE_TUNE, edit_json, theirs, transformers
from tests.support.hf_models import save_model, small_config

pytestmark = pytest.mark.slow
TOKENS = torch.arange(32).view(2, 16)


def config_in(folder, kind, **fields):
    small_config(kind).save_pretrained(folder)
    edit_json(folder / "config.json", **fields)
    return folder


def resolved(folder, *settings, key="config"):
    return with_imported_model(load_recipe(FINE_TUNE, [f"model.{key}={folder}", *settings])).model


@pytest.mark.parametrize(
    ("kind", "fields", "settings", "name"),
    [
        ("llama", {}, [], "llama"),
        ("llama", {}, ["model.name=transformers"], "transformers"),
        ("llama", {}, ["lora.rank=2"], "transformers"),
        ("llama", {}, ["model.overrides.attention_dropout=0.1"], "transformers"),
        ("llama", {"attention_bias": True}, [], "transformers"),
        ("qwen3", {}, [], "transformers"),
    ],
)
def test_only_a_plain_llama_runs_on_our_own(tmp_path, kind, fields, settings, name):
    model = resolved(config_in(tmp_path, kind, **fields), *settings, key="init_from")
    assert (model.name, model.dim, model.kv_heads, model.vocab_size) == (name, 32, 2, 320)
    assert (model.hf_config is None) == (name == "llama")


SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0}
YARN |= {"original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("qwen3", ["overrides.num_hidden_layers=3"], {"layer_types": [FULL] * 3}),
        (
            "qwen3",
            ["overrides={use_sliding_window: true, sliding_window: 4, max_window_layers: 1}"],
            {"layer_types": [FULL, SLIDING], "sliding_window": 4},
        ),
        ("gemma3_text", ["layers=3"], {"layer_types": [SLIDING, FULL, SLIDING]}),
        ("mistral", ["overrides.sliding_window=null"], {"sliding_window": None}),
        ("mistral", ["norm_eps=1e-3", "dim=64"], {"rms_norm_eps": 0.001, "hidden_size": 64}),
        ("qwen3", ["overrides.initializer_range=1"], {"initializer_range": 1.0}),
        ("gpt2", ["overrides.max_position_embeddings=99"], {"n_positions": 99}),
        (
            "qwen3",
            ["rope_theta=500", "overrides.rope_scaling={type: yarn, factor: 4e0}"],
            {"rope_parameters": YARN},
        ),
    ],
)
def test_changes_reach_the_config_and_derived_fields_follow(tmp_path, kind, settings, expected):
    model = resolved(config_in(tmp_path, kind), *(f"model.{each}" for each in settings))
    assert {name: model.hf_config[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "fields", "setting", "message"),
    [
        ("qwen3", {}, "overrides.hiden_act=gelu", "Did you mean model.overrides.hidden_act"),
        ("gemma3_text", {}, "rope_theta=5", "rope_parameters.full_attention.rope_theta"),
        ("qwen3", {}, "overrides.hidden_act=4", "refuses this config .*hidden_act"),
        ("qwen3", {}, "overrides.hidden_act=none", "cannot build .*none"),
        ("qwen3", {}, "overrides.sliding_window=4", "sliding_window would have no effect"),
        ("qwen3", {}, "overrides.rope_parameters.factor=2.0", "rope_type beside it is default"),
        ("qwen3", {}, "overrides.model_type=llama", "cannot be changed"),
        ("qwen3", {}, "rope_factor=2", "model.rope_factor is for the built-in Llama only"),
        ("qwen3", {}, "layers=3", "model.layers is 3, but it has 2"),
        ("qwen3", {}, "overrides.num_attention_heads=2", "heads is 2, but it has 4"),
        ("qwen3", {}, "name=llama", "Set model.name=transformers"),
        ("gpt2", {}, "norm_eps=0.1", "model.norm_eps: the config of .* has no rms_norm_eps"),
        ("gpt2", {}, "seq_len=257", r"transformer.wpe.weight .* only 256 positions"),
        ("qwen3", {"quantization_config": {"quant_method": "awq"}}, "", r"quantized weights \(awq"),
        ("qwen3", {"architectures": ["Qwen3ForTokenClassification"]}, "", "not a causal"),
        ("qwen3", {"model_type": "t5"}, "", "is a t5, which is not a causal"),
        ("qwen3", {"model_type": "bert"}, "", "is_decoder=False"),
        ("qwen3", {"model_type": "new"}, "", "model type new, which transformers .* does not know"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(tmp_path, kind, fields, setting, message):
    settings = [f"model.{setting}"] if setting else []
    with pytest.raises(InputError, match=message):
        resolved(config_in(tmp_path, kind, **fields), *settings, key="init_from")


def launch_of(run, *settings):
    return check_launch(load_recipe(FINE_TUNE, [f"run.dir={run}", *settings]), 1)


def start(launch):
    """Does what a launch and a worker do, up to a checkpoint of the first weights."""
    launch.rundir.create()
    launch._populate(1)
    stored = StoredRecipe.read(launch.rundir)
    task = CausalLMTask.of(stored, torch.device("cpu"))
    mesh = build_mesh(ParallelDims(1, 1), 0, torch.device("cpu"), None)
    task.restore_constants(model := build_model(task, mesh, None))
    task.initialize(model)
    checkpoint = Checkpoint.at(launch.rundir, 1, 1)
    stage = Stager({("model", name): tensor for name, tensor in model.state_dict().items()})
    stage.copy_to(copies := stage.views_of(stage.own_buffer()), None)
    shard = storage.write_shard(stage.chunks, copies, checkpoint.partial, 0)
    storage.write_metadata(checkpoint, [shard], Position(step=1))
    checkpoint.publish()
    return model.eval(), checkpoint.path


def test_a_run_resumes_and_exports_without_its_source_and_refuses_another_model(tmp_path):
    source, run = save_model(tmp_path / "model", "qwen3", chat=True), tmp_path / "run"
    edit_json(source / "generation_config.json", do_sample=True, top_k=7)
    settings = [f"model.config={source}/config.json", "model.overrides.rms_norm_eps=0.1"]
    launch = launch_of(run, *settings, "model.layers=3")
    assert launch.stored.corpus.vocab_size == 258  # the model's own tokenizer
    model, checkpoint = start(launch)
    shutil.rmtree(source)
    assert launch_of(run, *settings).stored.recipe.model == launch.stored.recipe.model
    for changed in (settings[:1], [*settings, "model.overrides.hidden_act=gelu"]):
        with pytest.raises(InputError, match=r"Cannot resume .* model\.overrides was"):
            launch_of(run, *changed)

    export(RunDir(run), checkpoint, out := tmp_path / "out", "fp32")
    exported = theirs(out)
    torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS))
    assert (exported.generation_config.top_k, exported.generation_config.eos_token_id) == (7, 257)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
    other = [f"model.config={out}", "model.overrides.attention_bias=true", f"run.start_from={run}"]
    with pytest.raises(InputError, match=r"k_proj\.bias is absent there"):
        launch_of(tmp_path / "next", *other)


CONFIG_CODE = """
import os, pathlib
from transformers import PreTrainedConfig

pathlib.Path(os.environ["MARK"]).touch()

class BigramConfig(PreTrainedConfig):
    model_type = "bigram"
"""
MODEL_CODE = """
import torch
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from .settings import BigramConfig

class Bigram(PreTrainedModel):
    config_class = BigramConfig

    def __init__(self, config):
        super().__init__(config)
        self.table = torch.nn.Embedding(config.vocab_size, 16)
        self.mix = torch.nn.Parameter(torch.eye(16))
        self.head = torch.nn.Linear(16, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, **options):
        return CausalLMOutput(logits=self.head(self.table(input_ids) @ self.mix))
"""


def test_a_models_own_code_runs_only_if_asked_and_then_travels_with_the_run(tmp_path, monkeypatch):
    (source := tmp_path / "model").mkdir()
    classes = {"AutoConfig": "settings.BigramConfig", "AutoModelForCausalLM": "bigram.Bigram"}
    config = {"model_type": "bigram", "vocab_size": 256, "auto_map": classes}
    files = {"config.json": json.dumps(config), "settings.py": CONFIG_CODE, "bigram.py": MODEL_CODE}
    for name, text in (files | {"private.py": ""}).items():
        (source / name).write_text(text)
    monkeypatch.setenv("MARK", str(mark := tmp_path / "ran"))
    cache = str(tmp_path / "cache")  # which transformers' own loader fills and puts on sys.path
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    monkeypatch.setattr("sys.path", [*sys.path])
    with pytest.raises(InputError, match=r"set model\.trust_remote_code=true"):
        launch_of(tmp_path / "run", f"model.config={source}")
    assert not mark.exists()

    launch = launch_of(tmp_path / "run", f"model.config={source}", "model.trust_remote_code=true")
    shutil.rmtree(source)
    model, checkpoint = start(launch)
    assert torch.equal(model.hf_model.mix, torch.eye(16))  # which only the constructor sets
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    refused = Namespace(dir=moved, step=None, no_code=True)
    with pytest.raises(InputError, match="cannot be exported without its own code"):
        checkpoint_export(refused)
    export(RunDir(moved), moved / "checkpoints" / checkpoint.name, out := tmp_path / "out", "fp32")
    assert {path.name for path in out.glob("*.py")} == {"settings.py", "bigram.py"}
    exported = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS))


def test_an_export_keeps_token_ids_that_the_model_computes_with(tmp_path):
    """RoBERTa counts positions from its padding id, which the run's tokenizer does not know."""
    source = save_model(tmp_path / "model", "roberta", chat=True, is_decoder=True, pad_token_id=1)
    model, checkpoint = start(launch_of(run := tmp_path / "run", f"model.config={source}"))
    export(RunDir(run), checkpoint, out := tmp_path / "out", "fp32")
    exported = theirs(out)
    torch.testing.assert_close(exported(TOKENS).logits, model.eval()(TOKENS))
    assert (exported.config.pad_token_id, exported.generation_config.pad_token_id) == (1, None)
