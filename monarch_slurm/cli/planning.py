"""The `plan` command."""

import contextlib
from argparse import Namespace
from typing import TYPE_CHECKING

from monarch_slurm.cli.parsing import Commands, add_json_flag
from monarch_slurm.errors import InputError

if TYPE_CHECKING:
    from monarch_slurm.recipe.schema import Recipe


def register(commands: Commands) -> None:
    add_json_flag(commands.on_recipe("plan", plan))


def plan(arguments: Namespace) -> int:
    """Estimate a recipe's memory and choose its layout, with no GPU. Exits 1 unless it fits."""
    import json

    from monarch_slurm.planning.choice import named_gpu, why_not_planned
    from monarch_slurm.planning.search import best_plan
    from monarch_slurm.planning.wording import as_json, as_text
    from monarch_slurm.recipe.loading import load_recipe
    from monarch_slurm.rocm.gpus import GPUS

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if reason := why_not_planned(recipe):
        raise InputError(reason)
    if not (gpu := named_gpu(recipe)):
        raise InputError(f"Name the GPU to plan for with cluster.gpu=, one of: {', '.join(GPUS)}.")
    recipe = _with_whole_model(recipe)
    chosen = best_plan(recipe, gpu, recipe.cluster.nodes)
    if arguments.json:
        print(json.dumps(as_json(recipe, chosen)))
    else:
        print(as_text(recipe, chosen))
    return 0 if chosen.fits else 1


def _with_whole_model(recipe: "Recipe") -> "Recipe":
    from dataclasses import replace

    from monarch_slurm.data.gathering import expand, own_tokenizer
    from monarch_slurm.data.vocabulary import find_tokenizer
    from monarch_slurm.hub.config import with_imported_model

    recipe = with_imported_model(recipe)
    if recipe.model.vocab_size:
        return recipe
    tokenizer = recipe.data.tokenizer
    with contextlib.suppress(InputError):  # the data need not be here yet
        tokenizer = tokenizer or own_tokenizer(expand([*recipe.data.files, *recipe.data.mixture]))
    if tokenizer is None:
        raise InputError(
            "The vocabulary's size is unknown: the data is missing, or names no tokenizer. "
            "Add model.vocab_size=N, or data.tokenizer=bytes or a Hugging Face name."
        )
    size = find_tokenizer("data.tokenizer", tokenizer).size
    return replace(recipe, model=replace(recipe.model, vocab_size=size))
