"""The `plan` command."""

from argparse import Namespace

from monarch_slurm.cli.parsing import Commands, add_json_flag
from monarch_slurm.errors import InputError


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    add_json_flag(commands.on_recipe("plan", plan))


def plan(arguments: Namespace) -> int:
    """Estimate a recipe's memory and choose its layout, with no GPU. Exits 1 unless it fits."""
    import json

    from monarch_slurm.planning.explain import as_json, as_text
    from monarch_slurm.planning.planner import named_gpu, why_not_planned, with_model_sizes
    from monarch_slurm.planning.search import best_plan
    from monarch_slurm.recipe.load import load_recipe
    from monarch_slurm.rocm.specs import GPU_SPECS

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if reason := why_not_planned(recipe):
        raise InputError(reason)
    if not (gpu := named_gpu(recipe)):
        raise InputError(
            f"Name the GPU to plan for with cluster.gpu=, one of: {', '.join(GPU_SPECS)}."
        )
    recipe = with_model_sizes(recipe)
    chosen = best_plan(recipe, gpu, recipe.cluster.nodes)
    if arguments.json:
        print(json.dumps(as_json(recipe, chosen)))
    else:
        print(as_text(recipe, chosen))
    return 0 if chosen.fits else 1
