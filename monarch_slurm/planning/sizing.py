"""Fills in the sizes that a recipe leaves to its imported model or its data."""

import contextlib
from dataclasses import replace

from monarch_slurm.data.gathering import default_tokenizer, expand_patterns
from monarch_slurm.data.vocabulary import find_tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.hub.config import with_imported_model
from monarch_slurm.recipe.schema import Recipe


def with_model_sizes(recipe: Recipe) -> Recipe:
    """Fill in the model's sizes that the recipe leaves to an imported model or to the tokenizer.

    Raises InputError if nothing gives the vocabulary's size.
    """
    recipe = with_imported_model(recipe)
    if recipe.model.vocab_size:
        return recipe
    tokenizer = recipe.data.tokenizer
    with contextlib.suppress(InputError):  # the data need not be here yet
        tokenizer = tokenizer or default_tokenizer(
            expand_patterns([*recipe.data.files, *recipe.data.mixture])
        )
    if tokenizer is None:
        raise InputError(
            "The vocabulary's size is unknown: the data is missing, or names no tokenizer. "
            "Add model.vocab_size=N, or data.tokenizer=bytes or a Hugging Face name."
        )
    size = find_tokenizer("data.tokenizer", tokenizer).size
    return replace(recipe, model=replace(recipe.model, vocab_size=size))
