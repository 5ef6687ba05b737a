"""Searches the parallel layouts that a recipe leaves open for the best one that fits in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from monarch_slurm.errors import InputError
from monarch_slurm.planning import memory_model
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

    @property
    def may_deadlock(self) -> bool:
        """FSDP with tensor parallelism is reported to deadlock on gfx90a (ROCm/rccl#2191)."""
        return self.gpu.gfx == "gfx90a" and self.layout.shard > 1 and self.layout.tensor > 1


def best_plan(recipe: Recipe, gpu: GpuSpec, nodes: int) -> LayoutPlan:
    """Return the preferred layout among those that fit, or else the one that comes nearest."""
    procs = memory_model.procs_per_node(recipe, gpu)
    # A hive is a group of GPUs that XGMI links directly.
    hive = procs if procs <= gpu.per_hive else math.gcd(procs, gpu.per_hive)
    plans = []
    for filled in _candidates(recipe, nodes * procs, hive):
        try:
            layout = plan_layout(filled, nodes, procs)
        except InputError:
            continue
        plan = _assess(filled, gpu, nodes, layout)
        if recipe.parallel.tensor or not plan.may_deadlock:
            plans.append(plan)
    if not plans:  # The recipe's own sizes are at fault, so let `plan_layout` raise its error.
        plans.append(_assess(recipe, gpu, nodes, plan_layout(recipe, nodes, procs)))
    wants_whole_nodes = recipe.parallel.strategy in ("hsdp", "diloco")

    def preference(plan: LayoutPlan) -> tuple[int, ...]:
        size, tensor = plan.layout.per_replica, plan.layout.tensor
        is_in_hive = hive % size == 0
        return (
            plan.device.excess + plan.host_excess,
            plan.may_deadlock,
            plan.tightest == plan.layout,  # A layout that can shrink is preferred.
            wants_whole_nodes and size % procs != 0,
            not is_in_hive,
            # A shard group's collectives overlap with compute, while a tensor group's stall it.
            tensor if is_in_hive else 0,
            # Two GPUs of a full mesh share one link, while each of eight can use seven.
            gpu.is_full_mesh and is_in_hive and plan.layout.shard > 1 and size < hive,
            size,
            tensor,
        )

    return min(plans, key=preference)


def _candidates(recipe: Recipe, workers: int, hive: int) -> Iterator[Recipe]:
    """Yield the recipe with each choice of sizes. `plan_layout` refuses the impossible ones."""
    parallel = recipe.parallel
    tensors = [size for size in _divisors(hive) if not uneven_parts(recipe, size)]
    for tensor in [parallel.tensor] if parallel.tensor else tensors:
        for shard in [parallel.shard] if parallel.shard else _divisors(workers // tensor):
            strategy = parallel.strategy
            if strategy == "auto":
                strategy = "fsdp" if shard * tensor == workers else "ddp" if shard == 1 else "hsdp"
            # A size that the strategy implies stays auto, so that it suits any number of nodes.
            stated = shard if strategy in ("hsdp", "diloco") else parallel.shard
            filled = replace(parallel, strategy=strategy, shard=stated, tensor=tensor)
            yield replace(recipe, parallel=filled)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _assess(recipe: Recipe, gpu: GpuSpec, nodes: int, layout: ParallelDims) -> LayoutPlan:
    procs = layout.workers // nodes
    tightest = layout
    while fewer := plan_shrunk_layout(recipe, nodes, tightest.workers // procs - 1, procs):
        tightest = fewer
    device = memory_model.device_budget(recipe, gpu, tightest)
    host = memory_model.host_budget(recipe, gpu, tightest)
    return LayoutPlan(recipe, gpu, nodes, layout, tightest, device, host)
