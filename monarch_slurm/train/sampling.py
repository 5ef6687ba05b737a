"""Continues a few prompts, to show what a language model has learnt. All ranks take part."""

import torch
from torch import Tensor, nn

from monarch_slurm.data.samples import TokenDataset
from monarch_slurm.data.vocabulary import Tokenizer
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.train.seeding import seed_of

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
