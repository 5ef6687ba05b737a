"""Loads, initializes and exports models of transformers, and compares with transformers itself."""

import contextlib
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from monarch_slurm import Recipe, compat, load_recipe
from monarch_slurm.checkpoint.staging import local_shard
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.models import deferred_random, hf_export, hf_weights
from monarch_slurm.models.hf_config import build_on_meta
from monarch_slurm.models.hf_files import read_object
from monarch_slurm.models.hf_import import with_checked_weights, with_imported_model
from monarch_slurm.recipe.schema import ModelSection
from tests.models.published import edit_json, theirs, transformers
from tests.support.hf_models import FAMILIES, save_model, small_config, small_model

safetensors = pytest.importorskip("safetensors.torch")

pytestmark = pytest.mark.slow
TOKENS = torch.arange(48).view(2, 24)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Small tensors then cross the boundaries of blocks."""
    monkeypatch.setattr(hf_weights, "_BLOCK_VALUES", 1500)
    monkeypatch.setattr(deferred_random, "_BLOCK_VALUES", 700)


def section_of(folder, *settings, key="init_from"):
    settings = [f"model.{key}={folder}", "model.name=transformers", "model.seq_len=24", *settings]
    recipe = with_imported_model(load_recipe(Recipe(), settings))
    return (with_checked_weights(recipe, folder) if key == "init_from" else recipe).model


def allocated(model):
    """Leaves the meta device as a worker does, but with NaN, so that a value left unset shows."""
    model.to_empty(device="cpu")
    model.tie_weights()
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            local_shard(tensor)[0].fill_(torch.nan)
    hf_weights.restore_buffers(model)
    return model.eval()


def loaded(folder, *settings):
    hf_weights.load_weights(
        model := allocated(build_on_meta(section_of(folder, *settings))), folder
    )
    return model


def tensors_of(model):
    return dict(model.named_buffers()) | model.state_dict()


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def files_of(folder):
    files = [safetensors.load_file(path) for path in folder.glob("*.safetensors")]
    return {name: tensor for file in files for name, tensor in file.items()}


def resave(folder, change):
    tensors = {name: t.clone() for name, t in change(files_of(folder)).items()}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@contextlib.contextmanager
def as_rank(rank, *shape):
    dist.init_process_group(
        "fake", rank=rank, world_size=torch.Size(shape).numel(), store=FakeStore()
    )
    try:
        yield init_device_mesh("cpu", shape, mesh_dim_names=("shard", "tensor"))
    finally:
        dist.destroy_process_group()
        compat.clear_sharding_caches()


def sharded(section, mesh):
    """Splits matrices by rows and by columns in turn, as tensor parallelism does, and then FSDP."""
    model = build_on_meta(section)
    for number, module in enumerate(model.base_model.layers.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dim() > 1 and mesh["tensor"].size() > 1:
                place = [Shard(number % 2 + weight.dim() - 2)]
                split = distribute_tensor(weight, mesh["tensor"], place, src_data_rank=None)
                setattr(module, name, nn.Parameter(split))
    for module in (*model.base_model.layers, model):
        fully_shard(module, mesh=mesh["shard"])
    return allocated(model)


def assert_shards_of(model, whole):
    for name, weight in model.named_parameters():
        local, offsets = local_shard(weight)
        box = tuple(slice(at, at + size) for at, size in zip(offsets, local.shape, strict=True))
        assert isinstance(weight, DTensor)
        assert not local.numel() or torch.equal(local, whole[name][box]), name


TYPES = [*FAMILIES, "gpt2", "gpt_neox", "deepseek_v3"]


def save(folder, kind):
    fields = {"head_dim": 8} if kind == "gpt_neox" else {}
    if kind == "deepseek_v3":  # Its router has a persistent buffer.
        fields = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
        fields |= {"first_k_dense_replace": 1, "moe_intermediate_size": 16, "q_lora_rank": 16}
        fields |= {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "num_key_value_heads": 4}
    save_model(folder, kind, **fields | ({"tie_word_embeddings": True} if kind == "gpt2" else {}))
    resave(folder, lambda found: {n: t + ("correction" in n) for n, t in found.items()})
    return folder


@pytest.mark.parametrize("kind", TYPES)
def test_weights_load_as_in_transformers_and_are_saved_as_it_saves_them(tmp_path, kind):
    folder, out = save(tmp_path / "model", kind), tmp_path / "out"
    model, expected = loaded(folder), theirs(folder)
    assert_same(tensors_of(model), tensors_of(expected))
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    out.mkdir()
    hf_export.write_model(out, section_of(folder), reversed(model.state_dict().items()))
    assert_same(files_of(out), files_of(folder))


@pytest.mark.parametrize("layout", [(3, 1), (2, 2)])
@pytest.mark.parametrize("kind", ["qwen3", "mixtral"])
def test_each_rank_gets_its_shards_and_reads_only_its_rows(tmp_path, monkeypatch, kind, layout):
    section = section_of(save_model(tmp_path, kind))
    pretrained, fresh = theirs(tmp_path).state_dict(), allocated(build_on_meta(section))
    hf_weights.initialize_weights(fresh, 5)
    counts, read_rows = [], hf_weights._read_rows
    monkeypatch.setattr(
        hf_weights, "_read_rows", lambda *a: counts.append((t := read_rows(*a)).numel()) or t
    )
    for rank in range(layout[0] * layout[1]):
        with as_rank(rank, *layout) as mesh:
            counts.clear()
            hf_weights.load_weights(model := sharded(section, mesh), tmp_path)
            assert_shards_of(model, pretrained)
            shards = [(local_shard(p)[0], p) for p in model.parameters()]
            assert sum(counts) == sum(len(own) * p.shape[1:].numel() for own, p in shards)
            hf_weights.initialize_weights(model, 5)
            assert_shards_of(model, fresh.state_dict())


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss", "gpt2"])
def test_fresh_weights_follow_the_models_own_initialization(tmp_path, kind):
    config = small_config(
        kind, pad_token_id=3, hidden_size=64, num_hidden_layers=3, layer_types=None
    )
    config.save_pretrained(tmp_path)
    section = section_of(tmp_path, key="config")
    model, other = allocated(build_on_meta(section)), allocated(build_on_meta(section))
    before = torch.get_rng_state()
    hf_weights.initialize_weights(model, 1)
    hf_weights.initialize_weights(other, 2)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(0)
    expected = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    drawn = []
    for name, weight in model.named_parameters():
        assert torch.equal(weight == 0, expected[name] == 0), name
        if expected[name].std() == 0:
            assert_same(weight, expected[name])
        elif weight.numel() > 200:
            assert weight.std().item() == pytest.approx(expected[name].std().item(), rel=0.2), name
            assert not torch.equal(weight, other.get_parameter(name))
            drawn += [row[:4].tolist() for row in weight.view(-1, weight.shape[-1]) if row.any()]
    assert len({*map(tuple, drawn)}) == len(drawn)  # No two rows share a seed.


def test_buffers_are_restored_without_allocating_any_weights(tmp_path):
    small_config("gpt_oss", intermediate_size=2**34).save_pretrained(tmp_path)  # 16 TiB a layer
    model = build_on_meta(ModelSection(hf_config=read_object(tmp_path / "config.json")))
    model.model.rotary_emb.to_empty(device="cpu").inv_freq.zero_()
    hf_weights.restore_buffers(model)
    assert_same(dict(model.named_buffers()), dict(small_model("gpt_oss").named_buffers()))


def test_files_without_the_base_models_prefix_and_with_old_buffers_load(tmp_path):
    expected = theirs(save(tmp_path, "gpt2")).state_dict()
    old = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.0.attn.masked_bias": torch.ones(())}
    resave(tmp_path, lambda found: {n.partition(".")[2]: t for n, t in found.items()} | old)
    assert_same(loaded(tmp_path).state_dict(), expected)


def test_a_tied_model_can_be_untied_and_a_head_of_its_own_unties_it(tmp_path):
    save_model(tmp_path, "qwen3")
    model = loaded(tmp_path, "model.tie_embeddings=false")
    assert model.lm_head.weight is not model.model.embed_tokens.weight
    assert_same(model.state_dict(), theirs(tmp_path).state_dict())
    embedding = model.lm_head.weight.detach()
    resave(tmp_path, lambda found: found | {"lm_head.weight": embedding})
    assert section_of(tmp_path).tie_embeddings
    embedding[-1, -1] += 1
    resave(tmp_path, lambda found: found | {"lm_head.weight": embedding})
    assert_same(loaded(tmp_path).state_dict(), theirs(tmp_path).state_dict())
    with pytest.raises(InputError, match=r"has an lm_head\.weight of its own"):
        section_of(tmp_path, "model.overrides.tie_word_embeddings=true")


EXPERT = "model.layers.1.block_sparse_moe.experts.{}.w1.weight"
NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({NORM: None}, f"lacks {NORM}"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({"score.weight": torch.ones(2)}, "has score.weight, for which the MixtralForCausalLM"),
        ({NORM: torch.ones(31)}, rf"{NORM} of shape \[32\], but .* F32 \[31\]"),
        ({NORM: torch.ones(32, dtype=torch.int8)}, "floating-point .* has it as I8"),
        ({EXPERT.format(2): None}, r"gate_up_proj cannot be made from"),
        ({"norm.weight": torch.ones(32)}, f"all names for {NORM}"),
    ],
)
def test_files_that_do_not_hold_just_the_model_are_refused(tmp_path, change, message):
    save_model(tmp_path, "mixtral")
    resave(tmp_path, lambda found: {n: t for n, t in (found | change).items() if t is not None})
    with pytest.raises(InputError, match=message):
        section_of(tmp_path)


def test_mxfp4_experts_are_dequantized(tmp_path):
    save_model(tmp_path, "gpt_oss", intermediate_size=64)
    generator, expected = torch.Generator().manual_seed(0), theirs(tmp_path).state_dict()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    tensors = files_of(tmp_path)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), generator=generator)
        scales = torch.randint(120, 130, codes.shape[:3], generator=generator)
        tensors[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        tensors[f"{name}_scales"] = scales.byte()
        values = torch.cat([magnitudes, -magnitudes])[codes] * 2.0 ** (scales[..., None] - 127)
        expected[name] = values.flatten(2).transpose(1, 2)
    resave(tmp_path, lambda _: tensors)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert "quantization_config" not in section_of(tmp_path).hf_config
    assert_same(loaded(tmp_path).state_dict(), expected)


def test_a_multimodal_model_gives_its_language_model(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    text = small_config("gemma3_text", final_logit_softcapping=None).to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert "language_model.model.norm.weight" in files_of(tmp_path)  # as the published ones have
    model = loaded(tmp_path, "model.overrides.text_config.max_position_embeddings=512")
    assert type(model).__name__ == "Gemma3ForCausalLM"
    assert model.config.max_position_embeddings == 512
    torch.testing.assert_close(model(TOKENS).logits, theirs(tmp_path)(TOKENS).logits)
    resave(tmp_path, lambda found: found | {"language_model.model.more": torch.ones(1)})
    with pytest.raises(InputError, match=r"has language_model\.model\.more"):
        section_of(tmp_path)


def test_an_export_is_written_as_it_is_read_and_split_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_export, "FILE_BYTES", 60_000)
    folder, out = save_model(tmp_path / "model", "mixtral"), tmp_path / "out"
    state, unwritten = theirs(folder).state_dict(), []

    def stream():
        total = 0
        for name, tensor in state.items():
            unwritten.append(total - sum(path.stat().st_size for path in out.iterdir()))
            total += tensor.nbytes
            yield name, tensor

    out.mkdir()
    hf_export.write_model(out, section_of(folder), stream())
    assert max(unwritten) <= 60_000
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == files_of(folder).keys()
    (out / "config.json").write_bytes((folder / "config.json").read_bytes())
    assert_same(theirs(out).state_dict(), state)
    assert_same(loaded(out).state_dict(), state)
    with pytest.raises(CheckpointError, match=r"lacks model\.embed_tokens\.weight"):
        hf_export.write_model(out, section_of(folder), list(state.items())[1:])
