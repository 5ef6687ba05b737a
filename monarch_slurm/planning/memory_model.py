"""Estimates the memory that a parallel layout needs on each GPU and on each node.

A trace of the model gives its activations, and the shapes of its parameters give what FSDP adds.
Tests compare the result with a trace of the whole sharded step.
"""

import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from typing import NamedTuple

from monarch_slurm.errors import InputError
from monarch_slurm.planning.traces import (
    Stage,
    StepTrace,
    Usage,
    Weight,
    model_sizes,
    shared_tracer,
    step_trace,
)
from monarch_slurm.recipe.parallel_dims import ParallelDims, requested_gpus, saving_replicas
from monarch_slurm.recipe.phases import batch_sizes
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.specs import GpuSpec

# A micro-batch is traced at its own size if it is within either of these.
_TRACED_SAMPLES = 4
_TRACED_TOKENS = 2**14


@dataclass(frozen=True)
class TensorBytes:
    """The bytes that each kind of tensor takes on one GPU."""

    weights: int
    gradients: int
    optimizer: int
    copies: int
    """Weights that are gathered or cast, and gradients that are not yet reduced."""
    activations: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


def micro_batch_of(recipe: Recipe, layout: ParallelDims) -> int:
    """Return the largest micro-batch that any phase of the run uses."""
    return max(_micro_batches(steady, layout)[0] for steady in _with_each_batch(recipe))


def least_tensors(recipe: Recipe, layout: ParallelDims) -> TensorBytes:
    """Return what one GPU holds at the very least, which needs no trace of a step."""
    sizes = model_sizes(recipe)
    whole = sizes.weight_bytes, sizes.gradient_bytes, sizes.optimizer_bytes
    weights, gradients, optimizer = (size // layout.per_replica for size in whole)
    return TensorBytes(weights, gradients, optimizer, copies=0, activations=0)


@shared_tracer()
def peak_tensors(recipe: Recipe, layout: ParallelDims) -> TensorBytes:
    """Estimate the tensors on one GPU at the peak of a step, in the phase that needs the most.

    Every phase is tried, because a smaller global batch can have larger micro-batches.
    """
    peaks = (_peak_of_step(steady, layout) for steady in _with_each_batch(recipe))
    return max(peaks, key=lambda tensors: tensors.total)


def _with_each_batch(recipe: Recipe) -> list[Recipe]:
    """Return a recipe without phases for each global batch size that the run uses."""
    return [
        replace(recipe, train=replace(recipe.train, global_batch=size), phases={})
        for size in sorted({*batch_sizes(recipe).values()})
    ]


def _peak_of_step(recipe: Recipe, layout: ParallelDims) -> TensorBytes:
    """Replay the trace of a micro-batch in this layout, and return its highest moment."""
    samples, passes = _micro_batches(recipe, layout)
    trace = _trace_of(recipe, layout, samples)
    shares = {block: _share(block, layout.shard) for block in {trace.root, *trace.blocks}}
    root, blocks = shares[trace.root], [shares[block] for block in trace.blocks]
    weights, gradients, optimizer = (
        sum(getattr(share, name) for share in (root, *blocks))
        for name in ("stored", "gradients", "optimizer")
    )
    if layout.per_replica == 1:
        moments = _unsharded_moments(trace.stages, is_accumulating=passes > 1)
    else:
        is_kept = recipe.parallel.zero_stage == 2
        moments = _sharded_moments(
            trace.stages,
            root,
            blocks,
            is_kept_for_backward=is_kept,
            is_kept_after_backward=is_kept and passes > 1,
        )
    if passes > 1:  # the first micro-batch has left all gradients
        moments = (moment._replace(gradients=gradients) for moment in moments)
    # Replicas share out Muon's work, and a rank then holds the results of the others too.
    all_results = gradients if recipe.train.precision == "fp32" else gradients // 2
    others = 0 if recipe.is_diloco else (layout.replicate - 1) * trace.update_bytes
    update = Usage(copies=trace.update_bytes + min(others, all_results), gradients=gradients)
    peak = max([*moments, update], key=sum)
    return TensorBytes(weights, peak.gradients, optimizer, peak.copies, peak.activations)


def _trace_of(recipe: Recipe, layout: ParallelDims, samples: int) -> StepTrace:
    """Trace a micro-batch. A large one is extrapolated, as its loss has very many chunks."""
    trace = partial(step_trace, recipe, tensor=layout.tensor, is_sharded=layout.per_replica > 1)
    most = max(_TRACED_SAMPLES, _TRACED_TOKENS // recipe.model.seq_len)
    if samples <= most:
        return trace(samples)
    if not (large := trace(most)).is_complete:
        return large

    def extended(low: Usage, high: Usage) -> Usage:
        steps, span = samples - most, most - most // 2
        return Usage(*(b + (b - a) * steps // span for a, b in zip(low, high, strict=True)))

    stages = [
        high._replace(
            peaks=(extended(low.peaks[0], high.peaks[0]), extended(low.peaks[1], high.peaks[1])),
            end=extended(low.end, high.end),
        )
        for low, high in zip(trace(most // 2).stages, large.stages, strict=True)
    ]
    return replace(large, stages=tuple(stages))


class _Share(NamedTuple):
    """The bytes that a block, or the rest of the model, takes on the first rank of its shards."""

    stored: int
    gradients: int
    optimizer: int
    gathered: int
    in_transit: int
    """The buffer of the all-gather, from which the weights are then copied."""
    unreduced: int
    """The buffer of the reduce-scatter."""


def _share(weights: Sequence[Weight], shard: int) -> _Share:
    def own(name: str) -> int:
        """FSDP pads the rows to a multiple of the shards, which matters if they are few."""
        return sum(getattr(w, name) * -(-w.rows // shard) // w.rows for w in weights)

    gathered = shard * own("gathered")
    return _Share(
        stored=own("stored"),
        gradients=own("gradient"),
        optimizer=own("optimizer"),
        gathered=gathered,
        in_transit=gathered if shard > 1 else 0,
        unreduced=shard * own("gradient"),
    )


def _plus(first: Usage, second: Usage) -> Usage:
    return Usage(*map(operator.add, first, second))


def _unsharded_moments(stages: Sequence[Stage], *, is_accumulating: bool) -> Iterator[Usage]:
    """Yield each stage's peak. Gradients that are added to earlier ones take no more room."""
    live = Usage()
    for stage in stages:
        yield _plus(live, stage.peaks[not is_accumulating])
        live = _plus(live, stage.end)


def _sharded_moments(
    stages: Sequence[Stage],
    root: _Share,
    blocks: Sequence[_Share],
    *,
    is_kept_for_backward: bool,
    is_kept_after_backward: bool,
) -> Iterator[Usage]:
    """Yield the moments at which memory can peak, with the buffers that FSDP adds to the trace."""
    live = Usage()  # Its `gradients` are those that wait for their reduce-scatter.
    gathered, reduced, last_buffer = root.gathered, 0, 0

    def moment(usage: Usage, buffers: int) -> Usage:
        now = _plus(live, usage)
        return Usage(now.copies + now.gradients + gathered + buffers, now.activations, reduced)

    upcoming = [blocks[s.block] for s in stages if s.is_backward and s.block is not None][::-1]
    for stage in stages:
        block = None if stage.block is None else blocks[stage.block]
        # In the backward pass the next block is gathered ahead, unless it has been kept.
        if block and stage.is_backward:
            upcoming.pop()
        is_ahead = stage.is_backward and upcoming and not is_kept_for_backward
        ahead = upcoming[-1].in_transit if is_ahead else 0
        if block is None:
            yield moment(stage.peaks[1], ahead + last_buffer)
            live = _plus(live, stage.end)
        elif not stage.is_backward:
            gathered += block.gathered
            yield moment(stage.peaks[1], block.in_transit)
            live = _plus(live, stage.end)
            gathered -= 0 if is_kept_for_backward else block.gathered
        else:
            gathered += 0 if is_kept_for_backward else block.gathered
            yield moment(stage.peaks[1], ahead + last_buffer)
            gathered -= 0 if is_kept_after_backward else block.gathered
            yield moment(stage.end, ahead + block.unreduced)
            live = _plus(live, stage.end._replace(gradients=0))
            reduced, last_buffer = reduced + block.gradients, block.unreduced
            yield moment(Usage(), ahead + last_buffer + block.gradients)
    gathered -= 0 if is_kept_after_backward else root.gathered
    yield moment(Usage(), root.unreduced)
    live = live._replace(gradients=0)
    yield moment(Usage(), root.unreduced + root.gradients)


def _micro_batches(recipe: Recipe, layout: ParallelDims) -> tuple[int, int]:
    """Return the size and the number of a worker's micro-batches in a step."""
    # The worker's samples are split into equal passes, which may be below `train.micro_batch`.
    share = -(-recipe.train.global_batch // layout.data_parallel)
    passes = -(-share // (recipe.train.micro_batch or share))
    return -(-share // passes), passes


GIB = 2**30
# These allow for memory that a trace of the tensors does not show.
ALLOCATOR_SHARE = 0.1
RUNTIME_BYTES = 4 * GIB
PROCESS_BYTES = 4 * GIB


@dataclass(frozen=True)
class MemoryBudget:
    """The memory needed on one GPU or node, in bytes by purpose, and its capacity if known."""

    parts: dict[str, int]
    capacity: int | None

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    @property
    def excess(self) -> int:
        return 0 if self.capacity is None else max(self.total - self.capacity, 0)


def procs_per_node(recipe: Recipe, gpu: GpuSpec) -> int:
    """Return how many workers a node will run: as the recipe says, or else one for each GPU."""
    return recipe.cluster.procs_per_node or requested_gpus(recipe) or gpu.per_node


def device_budget(
    recipe: Recipe, gpu: GpuSpec, layout: ParallelDims, tensors: TensorBytes
) -> MemoryBudget:
    """Estimate the memory of each GPU, if it holds these tensors."""
    parts = asdict(tensors)
    parts["reserve"] = int(ALLOCATOR_SHARE * sum(parts.values())) + RUNTIME_BYTES
    if gpu.shares_host_memory:
        parts["host"] = host_budget(recipe, gpu, layout).total // procs_per_node(recipe, gpu)
    return MemoryBudget(parts, gpu.memory_bytes)


def host_budget(recipe: Recipe, gpu: GpuSpec, layout: ParallelDims) -> MemoryBudget:
    """Estimate each node's host memory, for its processes, checkpoint staging and snapshots."""
    procs = procs_per_node(recipe, gpu)
    # The first few replicas share out the saving of what all replicas have in common.
    savers = layout.per_replica * saving_replicas(recipe, layout.replicate)
    sizes = model_sizes(recipe)
    saved = sizes.saved_bytes + layout.replicate * sizes.saved_bytes_per_replica
    state = min(procs, savers) * saved // savers
    has_buddy = layout.workers > procs
    parts = {
        "processes": procs * PROCESS_BYTES,
        "staging": state,
        # A node has two snapshot slots, of which staging uses one, and two more for its buddy's.
        "snapshots": (3 if has_buddy else 1) * state if recipe.has_snapshots else 0,
    }
    return MemoryBudget(parts, _requested_memory(recipe))


def _requested_memory(recipe: Recipe) -> int | None:
    """Return `slurm.extra.mem` in bytes, or None if it is unset or asks for the whole node."""
    if (given := recipe.slurm.extra_options.get("mem")) is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", str(given).upper())):
        raise InputError(f"slurm.extra.mem is {given!r}. Write a size such as 480G, or 0 for all.")
    return int(match[1]) << 10 * (1 + "KMGT".index(match[2] or "M")) or None
