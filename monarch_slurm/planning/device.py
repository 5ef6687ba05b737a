"""The tensors on one device at the peak of a training step."""

from dataclasses import dataclass

from monarch_slurm.recipe.layout import Layout
from monarch_slurm.recipe.schema import ModelSection, Recipe


@dataclass(frozen=True)
class Tensors:
    weights: int
    gradients: int
    optimizer: int
    gathered: int
    activations: int


def parameter_count(model: ModelSection) -> int:
    kv = (model.kv_heads or model.heads) * model.head_width
    block = model.dim * (2 * model.heads * model.head_width + 2 * kv + 3 * model.ffn_width + 2)
    return model.layers * block + model.dim * (model.vocabulary * (2 - model.tie_embeddings) + 1)


def micro_batch_of(recipe: Recipe, layout: Layout) -> int:
    share = -(-recipe.train.global_batch // layout.data_parallel)
    return min(recipe.train.micro_batch or share, share)


def peak_tensors(recipe: Recipe, layout: Layout) -> Tensors:
    model = recipe.model
    own = 4 * parameter_count(model) // layout.per_replica
    tokens = micro_batch_of(recipe, layout) * model.seq_len // layout.tensor
    kept = {"none": 40, "selective": 20, "full": 2}[recipe.train.activation_checkpointing]
    return Tensors(own, own, 2 * own, 0, tokens * model.dim * model.layers * kept)
