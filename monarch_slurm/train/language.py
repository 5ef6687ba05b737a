"""The built-in task: a Llama that predicts the next token."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from monarch_slurm.data.samples import TokenBatch, TokenDataset
from monarch_slurm.data.tokenizer import load_tokenizer
from monarch_slurm.data.vocabulary import Tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import ModelSection, Recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.stored import StoredRecipe
from monarch_slurm.train.devices import device_peak_flops, uses_bf16
from monarch_slurm.train.feed import BatchLoader
from monarch_slurm.train.llama import Llama
from monarch_slurm.train.loss import IGNORED
from monarch_slurm.train.pretrained import load_pretrained
from monarch_slurm.train.sampling import generate_texts
from monarch_slurm.train.task import Task


class TokenLoader:
    def __init__(self, samples: TokenDataset) -> None:
        self._samples = samples
        self.validation_count = samples.validation_count

    def start_mixtures_at(self, starts: Mapping[int, int]) -> None:
        self._samples.start_mixtures_at(starts)

    def training(self, numbers: Sequence[int]) -> dict[str, Any]:
        return _as_tensors(self._samples.training(numbers))

    def validation(self, numbers: Sequence[int]) -> dict[str, Any]:
        return _as_tensors(self._samples.validation(numbers))


def _as_tensors(batch: TokenBatch) -> dict[str, Any]:
    tokens = torch.from_numpy(batch.tokens)
    targets, count = tokens[:, 1:], batch.tokens[:, 1:].size
    if batch.counted is not None:
        targets = targets.where(torch.from_numpy(batch.counted), IGNORED)
        count = int(batch.counted.sum())
    return {
        "tokens": tokens[:, :-1].contiguous(),
        "targets": targets.contiguous(),
        "documents": None if batch.documents is None else torch.from_numpy(batch.documents),
        "count": count,
    }


@dataclass
class CausalLMTask(Task):
    recipe: Recipe
    samples: TokenDataset
    weights: Path | None = None
    """The folder of `model.init_from`."""
    tokenizer: Callable[[], Tokenizer] | None = None
    peak_flops: float | None = None

    _casts_parameters = True
    _uses_all_parameters = True

    @classmethod
    def of(cls, stored: StoredRecipe, device: torch.device) -> "CausalLMTask":
        recipe, corpus = stored.recipe, stored.corpus
        home = RunDir(recipe.run.dir or "").inputs
        return cls(
            recipe,
            TokenDataset(recipe, corpus, home),
            Path(stored.weights) if stored.weights else None,
            cache(partial(load_tokenizer, corpus, home)) if corpus.has_tokenizer else None,
            device_peak_flops(device) if uses_bf16(recipe, device) else None,
        )

    def model(self) -> nn.Module:
        with torch.device("meta"):
            return Llama(self.recipe.model)

    def initialize(self, model: nn.Module) -> None:
        assert isinstance(model, Llama)
        if self.weights:
            load_pretrained(model, self.weights)
        elif self.recipe.model.init_from:
            raise InputError("The run's checkpoints are gone. Start it again, to import the model.")
        else:
            model.initialize(self.recipe.run.seed)

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> dict[str, Tensor | float]:
        total = model(batch["tokens"], documents=batch["documents"], targets=batch["targets"])
        count = batch["count"]
        return {"loss": total / max(count, 1), "weight": count / self.recipe.model.seq_len}

    def _feed(self) -> BatchLoader:
        return TokenLoader(self.samples)

    def _split_layers(self, model: nn.Module, mesh: DeviceMesh) -> None:
        """Between the layers, each rank holds a part of the sequence."""
        part, whole = Shard(1), Replicate()
        plan: dict[str, ParallelStyle] = {
            "embed_tokens": RowwiseParallel(input_layouts=whole, output_layouts=part),
            "layers.*.*_layernorm": SequenceParallel(),
            "layers.*.self_attn": PrepareModuleInput(
                input_layouts=(part, None, None), desired_input_layouts=(whole, None, None)
            ),
            "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=part),
            "layers.*.mlp": PrepareModuleInput(input_layouts=part, desired_input_layouts=whole),
            "layers.*.mlp.gate_proj": ColwiseParallel(),
            "layers.*.mlp.up_proj": ColwiseParallel(),
            "layers.*.mlp.down_proj": RowwiseParallel(output_layouts=part),
            "norm": SequenceParallel(),
        }
        if not self.recipe.model.tie_embeddings:
            plan["lm_head"] = ColwiseParallel()
        parallelize_module(model, mesh, plan, src_data_rank=None)

    def _throughput(self, samples_per_second: float, workers: int) -> dict[str, float]:
        tokens = samples_per_second * self.recipe.model.seq_len
        rates = {"tokens_per_second": tokens, "tokens_per_second_per_device": tokens / workers}
        if self.peak_flops:
            rates["mfu"] = tokens / workers * flops_per_token(self.recipe.model) / self.peak_flops
        return rates

    def _texts(self, model: nn.Module, device: torch.device) -> list[str]:
        if not (self.tokenizer and self.recipe.train.sample_tokens):
            return []
        return generate_texts(self.recipe, model, self.tokenizer(), self.samples, device)


def flops_per_token(model: ModelSection) -> int:
    """Forward and backward, as PaLM counts: attention in full, and no recomputation."""
    queries, keys = model.attention_widths
    block = model.dim * (2 * queries + 2 * keys + 3 * model.ffn_width)
    attention = 2 * queries * model.seq_len
    return 6 * (model.layers * (block + attention) + model.dim * model.vocabulary)
