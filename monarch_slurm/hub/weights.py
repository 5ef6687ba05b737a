"""Finds the safetensors files of a Hugging Face model, and checks that they hold the model."""

from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.hub.config import read_object
from monarch_slurm.hub.fetching import require
from monarch_slurm.recipe.schema import ModelSection

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE)
_FLOATS = ("F64", "F32", "F16", "BF16")


def their_name(ours: str) -> str:
    return ours if ours.startswith("lm_head.") else f"model.{ours}"


def locate_weights(folder: Path, model: ModelSection) -> dict[str, Path]:
    """The file of each of our parameters. Reads only the headers."""
    safetensors = require("safetensors", "model.init_from")
    found = {}
    for path in _files(folder):
        try:
            with safetensors.safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    part = file.get_slice(name)
                    found[name] = (path, tuple(part.get_shape()), part.get_dtype())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"model.init_from: cannot read {path}: {error}. Download it again."
            ) from None
    files = {}
    for ours, shape in _shapes(model).items():
        path, saved_shape, dtype = found.get(name := their_name(ours), (folder, None, ""))
        if saved_shape != shape or dtype not in _FLOATS:
            has = f"has it as {dtype} {list(saved_shape)}" if saved_shape else "lacks it"
            raise InputError(
                f"model.init_from: config.json implies a floating-point {name} of shape "
                f"{list(shape)}, but {path} {has}. Check that the files belong together."
            )
        files[ours] = path
    return files


def _files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise InputError(
            f"model.init_from: {folder} has no {SINGLE_FILE} and no {INDEX_FILE}. Convert other "
            "formats by loading them with transformers and calling `save_pretrained`."
        )
    names = read_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict):
        raise InputError(f"model.init_from: {folder / INDEX_FILE} has no weight_map.")
    return sorted({folder / str(name) for name in names.values()})


def _shapes(model: ModelSection) -> dict[str, tuple[int, ...]]:
    dim, ffn = model.dim, model.ffn_width
    queries, keys = model.attention_widths
    block = {
        "input_layernorm": (dim,),
        "self_attn.q_proj": (queries, dim),
        "self_attn.k_proj": (keys, dim),
        "self_attn.v_proj": (keys, dim),
        "self_attn.o_proj": (dim, queries),
        "post_attention_layernorm": (dim,),
        "mlp.gate_proj": (ffn, dim),
        "mlp.up_proj": (ffn, dim),
        "mlp.down_proj": (dim, ffn),
    }
    shapes = {"embed_tokens": (model.vocabulary, dim), "norm": (dim,)}
    shapes |= {f"layers.{n}.{name}": s for n in range(model.layers) for name, s in block.items()}
    if not model.tie_embeddings:
        shapes["lm_head"] = (model.vocabulary, dim)
    return {f"{name}.weight": shape for name, shape in shapes.items()}
