"""The `plan` command."""

import contextlib
import json
from argparse import Namespace
from dataclasses import asdict, replace
from typing import Any

from monarch_slurm.cli.parsing import Commands, add_json_flag
from monarch_slurm.errors import InputError
from monarch_slurm.planning.budget import GIB, Budget
from monarch_slurm.planning.choice import named_gpu, why_not_planned
from monarch_slurm.planning.device import micro_batch_of, parameter_count
from monarch_slurm.planning.remedies import explain_misfit, remedies
from monarch_slurm.planning.search import Plan, best_plan
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.gpus import GPUS

_MEANINGS = {
    "weights": "fp32",
    "gradients": "fp32",
    "optimizer": "AdamW's two moments",
    "copies": "gathered or cast weights, and unreduced gradients",
    "activations": "with the loss",
    "reserve": "an allowance for the allocator, RCCL and the runtime",
    "host": "this device's share of the node's, below",
    "processes": "an allowance",
    "staging": "the state, on its way to a checkpoint",
    "snapshots": "on top of that",
}


def register(commands: Commands) -> None:
    add_json_flag(commands.on_recipe("plan", plan))


def plan(arguments: Namespace) -> int:
    """Estimate a recipe's memory and choose its layout, with no GPU. Exits 1 unless it fits."""
    from monarch_slurm.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    if reason := why_not_planned(recipe):
        raise InputError(reason)
    if not (gpu := named_gpu(recipe)):
        raise InputError(f"Name the GPU to plan for with cluster.gpu=, one of: {', '.join(GPUS)}.")
    recipe = _with_whole_model(recipe)
    chosen = best_plan(recipe, gpu, recipe.cluster.nodes)
    if arguments.json:
        print(json.dumps(_as_json(recipe, chosen)))
    else:
        print(_as_text(recipe, chosen))
    return 0 if chosen.fits else 1


def _with_whole_model(recipe: Recipe) -> Recipe:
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


def _as_json(recipe: Recipe, plan: Plan) -> dict[str, Any]:
    return {
        "fits": plan.fits,
        "gpu": plan.gpu.name,
        "parameters": parameter_count(recipe.model),
        "layout": asdict(plan.layout),
        "device": asdict(plan.device),
        "host": asdict(plan.host),
        "changes": [] if plan.fits else remedies(recipe, plan),
    }


def _as_text(recipe: Recipe, plan: Plan) -> str:
    layout, procs = plan.layout, plan.layout.workers // plan.nodes
    fewest = plan.tightest.workers // procs
    shrunk = f", shrunk to {fewest} node(s)" if fewest < plan.nodes else ""
    lines = [
        f"Model   {parameter_count(recipe.model):,} parameters",
        f"GPUs    {plan.nodes} node(s) x {procs} {plan.gpu.name}",
        f"Layout  replicate {layout.replicate} x shard {layout.shard} x tensor {layout.tensor}, "
        f"micro-batches of {micro_batch_of(recipe, layout)} x {recipe.model.seq_len} tokens",
        *_table(f"Each GPU at its peak{shrunk}", plan.device),
        *_table(f"Each node's host memory{shrunk}", plan.host),
        "",
    ]
    if plan.host.excess and not plan.host_excess:
        lines.append(
            "slurm.extra.mem leaves no room for snapshots, so restarts will read the disk."
        )
    return "\n".join([*lines, "It fits." if plan.fits else explain_misfit(recipe, plan)])


def _table(title: str, budget: Budget) -> list[str]:
    rows = [(name, size, _MEANINGS[name]) for name, size in budget.parts.items()]
    limit = f"of {budget.capacity / GIB:.1f}" if budget.capacity else ""
    rows.append(("total", budget.total, limit))
    body = [f"  {name:<12}{size / GIB:>8.1f}  {note}".rstrip() for name, size, note in rows]
    return ["", f"{title}, in GiB", *body]
