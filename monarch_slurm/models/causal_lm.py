"""Continues a few prompts, to show what a language model has learnt. All ranks take part.

The built-in task: a Llama that predicts the next token.
"""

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

from monarch_slurm.data.dataset import TokenBatch, TokenDataset
from monarch_slurm.data.tokenizer import Tokenizer, load_tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.models.llama import Llama, load_pretrained
from monarch_slurm.models.loss import IGNORED
from monarch_slurm.recipe.schema import ModelSection, Recipe
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.dataloader import BatchLoader
from monarch_slurm.train.devices import device_peak_flops, uses_bf16
from monarch_slurm.train.seeding import seed_of
from monarch_slurm.train.task import Task

_TEMPERATURE = 0.7
_PROMPT_TOKENS = 16


def generate_texts(
    recipe: Recipe,
    model: nn.Module,
    tokenizer: Tokenizer,
    samples: TokenDataset,
    device: torch.device,
) -> list[str]:
    prompts = [tokens for text in recipe.train.prompts if (tokens := tokenizer.encode(text))]
    texts = []
    for prompt in prompts or [samples.validation([0]).tokens[0, :_PROMPT_TOKENS].tolist()]:
        new = _continue(recipe, model, torch.tensor([prompt], device=device))[0].tolist()
        if tokenizer.eos_id is not None and tokenizer.eos_id in new[len(prompt) :]:
            new = new[: new.index(tokenizer.eos_id, len(prompt))]
        texts.append(tokenizer.decode(new))
    return texts


def _continue(recipe: Recipe, model: nn.Module, tokens: Tensor) -> Tensor:
    """The same draws each time, so that two texts differ only by what was learnt between them."""
    generator = torch.Generator(tokens.device).manual_seed(seed_of(recipe.run.seed, "text"))
    for _ in range(recipe.train.sample_tokens):
        window = tokens[:, -recipe.model.seq_len :]
        length = window.shape[1]
        # A tensor group shares out the sequence evenly.
        padded = nn.functional.pad(window, (0, -length % (recipe.parallel.tensor or 1)))
        logits = model(padded, place=length - 1).float()
        noise = torch.empty_like(logits).exponential_(generator=generator).log()
        tokens = torch.cat([tokens, (logits / _TEMPERATURE - noise).argmax(1, keepdim=True)], 1)
    return tokens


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
