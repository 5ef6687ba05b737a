"""Searches the parallel layouts that a recipe leaves open for the best one that fits in memory."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from monarch_slurm.errors import InputError
from monarch_slurm.planning import memory_model
from monarch_slurm.planning.traces import UntraceableError, shared_tracer
from monarch_slurm.recipe.parallel_dims import (
    ParallelDims,
    plan_layout,
    plan_shrunk_layout,
    uneven_parts,
)
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.specs import GpuSpec


@dataclass(frozen=True)
class LayoutPlan:
    """A parallel layout on a number of nodes, with the memory that it needs."""

    recipe: Recipe
    """The recipe with its `parallel` section filled in."""
    gpu: GpuSpec
    nodes: int
    layout: ParallelDims
    tightest: ParallelDims
    """The layout on the fewest nodes that the run may shrink to. The budgets are for this one."""
    device: memory_model.MemoryBudget
    host: memory_model.MemoryBudget

    @property
    def host_excess(self) -> int:
        """The host memory that is missing. Snapshots do not count, as a run can do without them."""
        return max(self.host.excess - self.host.parts["snapshots"], 0)

    @property
    def fits(self) -> bool:
        return not (self.device.excess or self.host_excess)


def may_deadlock(gpu: GpuSpec, layout: ParallelDims) -> bool:
    """FSDP with tensor parallelism is reported to deadlock on gfx90a (ROCm/rccl#2191)."""
    return gpu.gfx == "gfx90a" and layout.shard > 1 and layout.tensor > 1


class _Choice(NamedTuple):
    """A layout whose memory is not known yet. The fields are as in `LayoutPlan`."""

    recipe: Recipe
    layout: ParallelDims
    tightest: ParallelDims


@shared_tracer()
def best_plan(recipe: Recipe, gpu: GpuSpec, nodes: int) -> LayoutPlan:
    """Return the preferred layout among those that fit, or else the one that comes nearest.

    Raises UntraceableError if the model's memory cannot be found out.
    """
    return fitting_plan(recipe, gpu, nodes) or min(
        _assess(_choices(recipe, gpu, nodes), gpu, nodes),
        key=lambda plan: plan.device.excess + plan.host_excess,
    )


@shared_tracer()
def fitting_plan(recipe: Recipe, gpu: GpuSpec, nodes: int) -> LayoutPlan | None:
    """Return the preferred layout among those that fit. No layout after that one is traced."""
    plans = _assess(_choices(recipe, gpu, nodes), gpu, nodes, skips_hopeless=True)
    return next((plan for plan in plans if plan.fits), None)


def _choices(recipe: Recipe, gpu: GpuSpec, nodes: int) -> list[_Choice]:
    """Return the layouts that the recipe allows, with the most preferred first."""
    procs = memory_model.procs_per_node(recipe, gpu)
    # A hive is a group of GPUs that XGMI links directly.
    hive = procs if procs <= gpu.per_hive else math.gcd(procs, gpu.per_hive)

    def choice_of(filled: Recipe) -> _Choice:
        tightest = layout = plan_layout(filled, nodes, procs)
        while fewer := plan_shrunk_layout(filled, nodes, tightest.workers // procs - 1, procs):
            tightest = fewer
        return _Choice(filled, layout, tightest)

    choices = []
    for filled in _candidates(recipe, nodes * procs, hive):
        with contextlib.suppress(InputError):
            choice = choice_of(filled)
            if recipe.parallel.tensor or not may_deadlock(gpu, choice.layout):
                choices.append(choice)
    wants_whole_nodes = recipe.parallel.strategy in ("hsdp", "diloco")

    def preference(choice: _Choice) -> tuple[int, ...]:
        size, tensor = choice.layout.per_replica, choice.layout.tensor
        is_in_hive = hive % size == 0
        return (
            may_deadlock(gpu, choice.layout),
            choice.tightest == choice.layout,  # A layout that can shrink is preferred.
            wants_whole_nodes and size % procs != 0,
            not is_in_hive,
            # A shard group's collectives overlap with compute, while a tensor group's stall it.
            tensor if is_in_hive else 0,
            # Two GPUs of a full mesh share one link, while each of eight can use seven.
            gpu.is_full_mesh and is_in_hive and choice.layout.shard > 1 and size < hive,
            size,
            tensor,
        )

    # If there are none, the recipe's own sizes are at fault, so let `plan_layout` raise its error.
    return sorted(choices, key=preference) or [choice_of(recipe)]


def _candidates(recipe: Recipe, workers: int, hive: int) -> Iterator[Recipe]:
    """Yield the recipe with each choice of sizes. `plan_layout` refuses the impossible ones."""
    parallel = recipe.parallel
    tensors = [size for size in _divisors(hive) if not uneven_parts(recipe, size)]
    for tensor in [parallel.tensor] if parallel.tensor else tensors:
        for shard in [parallel.shard] if parallel.shard else _divisors(workers // tensor):
            yield with_sizes(recipe, shard, tensor, workers)


def with_sizes(recipe: Recipe, shard: int, tensor: int, workers: int) -> Recipe:
    """Fill in the recipe's `parallel` section with these sizes, and the strategy that they mean."""
    parallel, strategy = recipe.parallel, recipe.parallel.strategy
    if strategy == "auto":
        strategy = "fsdp" if shard * tensor == workers else "ddp" if shard == 1 else "hsdp"
    # A size that the strategy implies stays auto, so that it suits any number of nodes.
    stated = shard if strategy in ("hsdp", "diloco") else parallel.shard
    filled = replace(parallel, strategy=strategy, shard=stated, tensor=tensor)
    return replace(recipe, parallel=filled)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _assess(
    choices: Sequence[_Choice], gpu: GpuSpec, nodes: int, *, skips_hopeless: bool = False
) -> Iterator[LayoutPlan]:
    """Yield the plan of each choice, except for tensor groups that the model cannot run in.

    With `skips_hopeless`, a choice is not traced if it lacks room even without its activations.
    """
    has_alternative = any(choice.layout.tensor == 1 for choice in choices)
    for recipe, layout, tightest in choices:
        least = memory_model.least_tensors(recipe, tightest)
        device = memory_model.device_budget(recipe, gpu, tightest, least)
        host = memory_model.host_budget(recipe, gpu, tightest)
        untraced = LayoutPlan(recipe, gpu, nodes, layout, tightest, device, host)
        if skips_hopeless and not untraced.fits:
            continue
        try:
            peak = memory_model.peak_tensors(recipe, tightest)
        except UntraceableError:
            if layout.tensor > 1 and has_alternative:
                continue
            raise
        yield replace(untraced, device=memory_model.device_budget(recipe, gpu, tightest, peak))
