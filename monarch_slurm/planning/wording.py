"""A plan as text for people, and as JSON."""

from dataclasses import asdict
from typing import Any

from monarch_slurm.planning.budget import GIB, MemoryBudget
from monarch_slurm.planning.device import micro_batch_of, parameter_count
from monarch_slurm.planning.remedies import explain_misfit, remedies
from monarch_slurm.planning.search import LayoutPlan
from monarch_slurm.recipe.schema import Recipe

DEADLOCK_NOTE = (
    "this layout combines sharding with tensor parallelism, which is reported to deadlock on "
    "MI210 and MI250X (ROCm/rccl#2191). If the run hangs, set parallel.tensor=1."
)

_MEANINGS = {
    "weights": "fp32",
    "gradients": "fp32",
    "optimizer": "AdamW's two moments, and any outer state of DiLoCo",
    "copies": "gathered or cast weights, and unreduced gradients",
    "activations": "with the loss",
    "reserve": "an allowance for the allocator, RCCL and the runtime",
    "host": "this device's share of the node's, below",
    "processes": "an allowance",
    "staging": "the state, on its way to a checkpoint",
    "snapshots": "on top of that",
}


def as_json(recipe: Recipe, plan: LayoutPlan) -> dict[str, Any]:
    """Return what `plan --json` prints. `recipe` is as the user wrote it."""
    return {
        "fits": plan.fits,
        "gpu": plan.gpu.name,
        "parameters": parameter_count(recipe.model),
        "layout": asdict(plan.layout),
        "device": asdict(plan.device),
        "host": asdict(plan.host),
        "changes": [] if plan.fits else remedies(recipe, plan),
    }


def as_text(recipe: Recipe, plan: LayoutPlan) -> str:
    """Return what `plan` prints. `recipe` is as the user wrote it."""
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
    if plan.may_deadlock:
        lines.append(f"note: {DEADLOCK_NOTE}")
    if plan.host.excess and not plan.host_excess:
        lines.append(
            "slurm.extra.mem leaves no room for snapshots, so restarts will read the disk."
        )
    return "\n".join([*lines, "It fits." if plan.fits else explain_misfit(recipe, plan)])


def _table(title: str, budget: MemoryBudget) -> list[str]:
    rows = [(name, size, _MEANINGS[name]) for name, size in budget.parts.items()]
    limit = f"of {budget.capacity / GIB:.1f}" if budget.capacity else ""
    rows.append(("total", budget.total, limit))
    body = [f"  {name:<12}{size / GIB:>8.1f}  {note}".rstrip() for name, size, note in rows]
    return ["", f"{title}, in GiB", *body]
