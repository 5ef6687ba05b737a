"""LoRA in one process: what is adapted, what is saved, the frozen base, and both exports."""

import json
import os
import shutil
import warnings
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from monarch_slurm import InputError, load_recipe
from monarch_slurm.data import checksums
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models import lora, transformers_spec
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.models.hf_export import export
from monarch_slurm.models.transformers_lm import ForwardOptions, TransformersLM
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe import LoraSection, ModelSection
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.run import frozen_base
from monarch_slurm.run.finish import finish_run
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.step import build_engine
from tests.models.hf_workers import save
from tests.models.published import FINE_TUNE, edit_json, theirs, transformers
from tests.support.hf_models import save_model, small_config
from tests.support.runs import flip_a_byte

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TOKENS = torch.arange(32).view(2, 16)
ATTENTION = {f"self_attn.{letter}_proj.weight" for letter in "qkvo"}
EXPERTS = "[all-linear,experts.gate_up_proj,experts.down_proj]"
QWEN2_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 3}
QWEN2_MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}


def adapted(family, *targets, dropout=0.0, **fields):
    """The weights in the last block that get adapters."""
    config = small_config(family, **fields).to_dict()
    model = TransformersLM(ModelSection(name="transformers", hf_config=config))
    lora.add_adapters(model, LoraSection(rank=2, targets=list(targets), dropout=dropout))
    assert all(("lora_" in name) == p.requires_grad for name, p in model.named_parameters())
    return {name.partition(".1.")[2] for name in lora.adapted_layers(model.hf_model)} - {""}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen3", ATTENTION | {f"mlp.{name}_proj.weight" for name in ("gate", "up", "down")}),
        ("gpt2", {f"{n}.weight" for n in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")}),
        ("qwen3_moe", ATTENTION),
        ("gpt_oss", ATTENTION),
        ("phimoe", ATTENTION),  # its router is a linear layer
        ("mamba", {"mixer.in_proj.weight", "mixer.x_proj.weight"}),
    ],
)
def test_by_default_the_linear_layers_are_adapted_but_no_router(family, expected):
    assert adapted(family) == adapted(family, "all-linear") == expected


def test_fused_experts_and_routers_are_adapted_when_they_are_named():
    assert adapted("mixtral", "down_proj", "gate") == {"mlp.experts.down_proj", "mlp.gate.weight"}
    with pytest.raises(InputError, match=r"lora\.dropout cannot apply to mlp\.experts\.down_proj"):
        adapted("mixtral", "down_proj", dropout=0.1)


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # The check of the forward pass has tests of its own, and would take most of the time here.
    monkeypatch.setattr(transformers_spec, "check_forward", lambda _: (ForwardOptions(), []))
    yield Runs(
        tmp_path, init_mesh(dist.HashStore(), ParallelDims(1, 1), 0, CPU, timedelta(hours=1))
    )
    dist.destroy_process_group()


class Runs:
    """Launches LoRA runs on the model in `base`, and trains them in this process."""

    def __init__(self, folder, mesh):
        self.folder, self.mesh = folder, mesh
        self.base, self.rundir = folder / "base", RunDir(folder / "run")
        (folder / "text.txt").write_text("The king shall speak, and the queen shall not.\n" * 50)

    def launch(self, *settings):
        if not self.rundir.path.exists() and not self.base.exists():
            save_model(self.base, "qwen3")
        ours = [f"run.dir={self.rundir}", f"model.init_from={self.base}", "lora.rank=4"]
        ours += [f"data.files={self.folder}/text.txt", "train.global_batch=4", "optimizer.lr=0.1"]
        ours += ["cluster.procs_per_node=1"]
        return check_launch(load_recipe(FINE_TUNE, [*ours, *settings]), 1)

    def engine(self, stored):
        return build_engine(stored.recipe, CausalLMTask.of(stored, CPU), self.mesh)

    def train(self, *settings):
        """Leave a stopped run with a checkpoint, and return the model that was saved."""
        journal = (launch := self.launch(*settings)).claim()
        (engine := self.engine(launch.stored)).initialize()
        for step in (1, 2):
            engine.step(step, engine.read(step))
        self.checkpoint = save(engine, self.rundir, 2)
        finish_run(self.rundir, journal, "stopped", "The test has saved.")
        return engine.model.eval()

    def export(self, name="out", **options):
        export(self.rundir, self.checkpoint, self.folder / name, "fp32", **options)
        return self.folder / name


@pytest.mark.parametrize("target", ["query", "lm_head", "embed_tokens", "proj", "mlp"])
def test_a_bad_target_is_refused_at_launch_with_the_names_that_exist(runs, target):
    with pytest.raises(InputError, match=rf"ends in '{target}'.*self_attn\.q_proj.*mlp\.up_proj"):
        runs.launch(f"lora.targets=[q_proj,{target}]")


def test_the_first_adapters_are_drawn_as_peft_draws_them(runs):
    def first(*settings):
        (engine := runs.engine(runs.launch("lora.rank=64", *settings).stored)).initialize()
        return engine.model.hf_model

    ours, config = first(), peft.LoraConfig(r=64, target_modules="all-linear")
    for name, expected in peft.inject_adapter_in_model(
        config, theirs(runs.base)
    ).named_parameters():
        weight = ours.get_parameter(name)
        assert weight.abs().max().item() == pytest.approx(expected.abs().max().item(), rel=0.01)
        assert weight.std().item() == pytest.approx(expected.std().item(), rel=0.06)
    names = [f"model.layers.0.self_attn.{letter}_proj.lora_A.default.weight" for letter in "qk"]
    drawn = [*map(ours.get_parameter, names), first("run.seed=1").get_parameter(names[0])]
    assert len({weight.sum().item() for weight in drawn}) == 3


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("auto", torch.float32)]
)
@pytest.mark.parametrize("strategy", ["ddp", "diloco"])
def test_the_base_has_the_precision_of_the_passes_and_is_no_part_of_the_state(
    runs, precision, dtype, strategy
):
    stored = runs.launch(f"train.precision={precision}").stored
    parallel = replace(stored.recipe.parallel, strategy=strategy)
    engine = runs.engine(replace(stored, recipe=replace(stored.recipe, parallel=parallel)))
    types = {(p.requires_grad, p.dtype) for p in engine.model.parameters()}
    assert types == {(False, dtype), (True, torch.float32)}
    for state in (engine.state.tensors(), engine.state.common(), engine.state.to_save(engine.comm)):
        names = {".".join(path) for path in state if "buffers" not in path}
        assert names and all(".lora_" in name for name in names)


def rewrite_in_secret(path):
    """Change a weight, and keep the file's size, inode and modification time."""
    before = path.stat()
    flip_a_byte(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda base: rewrite_in_secret(base / "model.safetensors"), "has other content"),
        (lambda base: (base / "model.safetensors").unlink(), "lacks model.safetensors"),
        (lambda base: (base / "model.safetensors.index.json").touch(), "index.json is new"),
        (lambda base: edit_json(base / "config.json", head_dim=8), "config.json has other content"),
        (shutil.rmtree, "is missing"),
    ],
)
def test_a_changed_base_is_noticed_by_a_launch_a_worker_and_an_export(
    runs, monkeypatch, harm, message
):
    monkeypatch.setattr(checksums, "_SETTLING_SECONDS", 0)  # so that the stamps are relied on
    runs.train()
    harm(runs.base)
    worker = partial(runs.engine, StoredRecipe.read(runs.rundir))
    for use in (runs.launch, worker, runs.export, partial(runs.export, adapter=True)):
        with pytest.raises(InputError, match=f"frozen base model in {runs.base} .*{message}"):
            use()
    assert not (runs.folder / "out").exists()


def test_a_base_that_changes_while_a_worker_reads_it_is_noticed(runs, monkeypatch):
    stored = runs.launch().stored
    monkeypatch.setattr(
        lora, "load_weights", lambda *_: flip_a_byte(runs.base / "model.safetensors")
    )
    with pytest.raises(InputError, match="changed while it was read"):
        runs.engine(stored)


def test_an_untouched_base_is_not_read_for_its_checksums_again(runs, monkeypatch):
    monkeypatch.setattr(checksums, "_SETTLING_SECONDS", 0)
    runs.train()
    read = []
    monkeypatch.setattr(frozen_base, "checksums_of", lambda paths: read.extend(paths) or [])
    runs.engine(runs.launch().stored)
    assert read == []


def test_a_base_that_has_moved_can_be_named_anew_but_no_other(runs):
    expected = runs.train()(TOKENS)
    shutil.copytree(runs.base, moved := runs.folder / "moved")
    shutil.rmtree(runs.base)
    stored = runs.launch(f"model.init_from={moved}").stored
    assert stored.recipe.model.init_from == stored.weights == str(moved)
    (engine := runs.engine(stored)).state.load(runs.checkpoint)
    assert torch.equal(engine.model(TOKENS), expected)
    torch.testing.assert_close(theirs(runs.export(base=str(moved)))(TOKENS).logits, expected)
    other = save_model(runs.folder / "other", "qwen3", seed=1)
    with pytest.raises(InputError, match=f"{other} has changed"):
        runs.launch(f"model.init_from={other}")


def test_a_base_that_is_named_by_a_relative_path_moves_with_the_project(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    runs.train("model.init_from=./base")
    (project := runs.folder / "project").mkdir()
    moved = runs.base.rename(project / "base")
    monkeypatch.chdir(project)
    assert runs.launch("model.init_from=./base").stored.weights == str(moved)


class FakeHub:
    """Stands in for `snapshot_download`, with a model whose newest commit can change."""

    def __init__(self, folder):
        self.newest, self.folder = "a" * 40, folder
        self.cache = folder / "models--owner--model/snapshots"

    def __call__(self, name, revision, allow_patterns, **_):
        commit = revision or self.newest
        if not (published := self.folder / commit).exists():
            save_model(published, "qwen3", seed=ord(commit[0]))
        (cached := self.cache / commit).mkdir(parents=True, exist_ok=True)
        for path in (path for pattern in allow_patterns for path in published.glob(pattern)):
            shutil.copy(path, cached)
        return cached


def test_a_hub_name_stays_at_the_commit_that_the_run_began_with(runs, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", hub := FakeHub(runs.folder))
    runs.train(named := "model.init_from=owner/model")
    first, hub.newest = hub.newest, "b" * 40
    shutil.rmtree(hub.cache)
    config = json.loads((runs.export(adapter=True) / "adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/model", first)
    runs.engine(runs.launch(named).stored)  # which needs all that the base is read from
    child = [f"run.dir={runs.folder}/child", f"run.start_from={runs.rundir}"]
    for settings in ([], child):
        stored = runs.launch(named, *settings).stored
        assert (stored.recipe.model.init_from, stored.base.on_hub[1]) == ("owner/model", first)
    assert runs.launch(named, child[0]).stored.base.on_hub[1] == hub.newest


def test_another_run_can_start_only_from_the_same_base_and_adapters(runs):
    runs.train()
    other = save_model(runs.folder / "other", "qwen3", seed=1)
    child = [f"run.dir={runs.folder}/child", f"run.start_from={runs.rundir}"]
    assert runs.launch(*child, "lora.dropout=0.1").start_from.step == 2
    for change, message in {
        f"model.init_from={other}": "is not the frozen base of that run",
        "lora.rank=null": "lora.rank is 4 there and None here",
        "lora.alpha=1": "lora.alpha is 8.0 there and 1.0 here",
        "lora.targets=q_proj": "lora.targets is",
    }.items():
        with pytest.raises(InputError, match=message):
            runs.launch(*child, change)


@pytest.mark.parametrize(
    ("family", "fields", "settings"),
    [
        ("qwen3", {"dtype": torch.bfloat16}, ["lora.alpha=2.5", "lora.dropout=0.1"]),
        ("gpt2", {"tie_word_embeddings": True}, []),
        ("mixtral", {}, [f"lora.targets={EXPERTS}"]),
        ("gpt_oss", {}, ["lora.targets=[experts.gate_up_proj,router]"]),
        # peft would take the short names of the shared expert's layers for the fused experts too.
        ("qwen2_moe", QWEN2_MOE, []),
    ],
)
def test_both_exports_give_the_trained_logits(runs, family, fields, settings):
    save_model(runs.base, family, **fields)
    model = runs.train(*settings)
    adapter = runs.export("adapter", adapter=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        loaded = [
            theirs(runs.export()),
            peft.PeftModel.from_pretrained(theirs(runs.base), adapter),
            peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32),
        ]
    expected = model(TOKENS)
    assert (theirs(runs.base)(TOKENS).logits - expected).abs().max() > 0.1
    for each in loaded:
        torch.testing.assert_close(each(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(adapter).encode("é!") == list("é!".encode())


def test_the_adapter_of_a_multimodal_base_loads_into_the_whole_model(runs):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    text = small_config("gemma3_text", final_logit_softcapping=None)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(runs.base)
    expected = runs.train("data.tokenizer=bytes")(TOKENS)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(runs.export(adapter=True))
    torch.testing.assert_close(loaded(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_comes_with_the_config_that_the_run_changed(runs, capsys):
    expected = runs.train("model.overrides.rms_norm_eps=0.1")(TOKENS)
    adapter = runs.export(adapter=True)
    assert "base_config" in capsys.readouterr().err
    config = transformers.AutoConfig.from_pretrained(adapter / "base_config")
    base = transformers.AutoModelForCausalLM.from_pretrained(runs.base, config=config)
    logits = peft.PeftModel.from_pretrained(base, adapter)(TOKENS).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_the_options_for_lora_are_refused_for_a_run_without_it(runs):
    runs.train("lora.rank=null")
    for option, value in {"adapter": True, "base": str(runs.base)}.items():
        with pytest.raises(InputError, match=f"--{option}: .* Leave the option out"):
            runs.export(**{option: value})
