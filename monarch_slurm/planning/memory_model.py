"""Estimates the memory that a parallel layout needs on each GPU and on each node.

The formulas mirror the training step of the built-in Llama. Tests compare them with traces of it.
"""

import re
from dataclasses import asdict, astuple, dataclass, replace

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.parallel_dims import ParallelDims, requested_gpus, saving_replicas
from monarch_slurm.recipe.phases import batch_sizes
from monarch_slurm.recipe.schema import ModelSection, Recipe
from monarch_slurm.rocm.specs import GpuSpec

_FP32 = 4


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


def parameter_count(model: ModelSection) -> int:
    """Return the number of parameters of the built-in Llama."""
    return model.layers * _block_parameters(model) + _root_parameters(model)


def micro_batch_of(recipe: Recipe, layout: ParallelDims) -> int:
    """Return the largest micro-batch that any phase of the run uses."""
    return max(_micro_batches(steady, layout)[0] for steady in _with_each_batch(recipe))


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
    """Return the largest of the four moments at which a step's memory can peak."""
    model, tensor = recipe.model, layout.tensor
    width = _FP32 if recipe.train.precision == "fp32" else 2
    own = _FP32 * parameter_count(model) // layout.per_replica
    own_root = _FP32 * _root_parameters(model) // layout.per_replica
    block, root = _block_parameters(model) // tensor, _root_parameters(model) // tensor
    head = model.vocabulary * model.dim // tensor
    samples, passes = _micro_batches(recipe, layout)
    tokens, is_accumulating = samples * model.seq_len, passes > 1
    activations = _activations(recipe, layout, tokens, width)

    # `held` are the copies that the forward pass leaves, and `lasting` those that outlast the
    # backward pass. Each `in_` is added in the loss, or a block's or the embedding's backward pass.
    if layout.per_replica == 1:
        cast = 0 if width == _FP32 else width  # autocast copies the weights.
        held, lasting, in_use = cast * block * model.layers, 0, 0
        in_loss = (cast + _FP32) * head
        in_block = cast * block + _FP32 * model.dim * model.ffn_width
        in_embedding = _FP32 * head * (is_accumulating + model.tie_embeddings)
    else:
        is_kept = recipe.parallel.zero_stage == 2
        in_use = width * (root + block)
        held = width * (root + block * model.layers) if is_kept else in_use
        lasting = held if is_kept and is_accumulating else 0
        in_loss, in_block = _FP32 * head, width * (head + block) + _FP32 * block
        # Each rank of a tensor group computes the embedding's whole gradient, then slices it.
        uncut = width * head * tensor if tensor > 1 else 0
        gathered = 0 if lasting else width * root
        in_embedding = width * root + max(_FP32 * root, gathered + uncut + _FP32 * block)

    # AdamW has two moments. DiLoCo adds the outer weights and their momentum.
    optimizer = (4 if recipe.is_diloco else 2) * own

    def moment(gradients: int, copies: int, live: int) -> TensorBytes:
        return TensorBytes(own, own if is_accumulating else gradients, optimizer, copies, live)

    all_kept = activations.mask + model.layers * activations.kept
    logits = _FP32 * min(model.loss_chunk_tokens, tokens) * model.vocabulary // tensor
    # The loss holds the logits, their softmax and both gradients, or the output layer's gradient.
    loss = activations.in_loss + max((5 if tensor > 1 else 4) * logits, logits // 2 + width * head)
    one_block = activations.mask + activations.kept + activations.in_block
    moments = (
        moment(0, held + in_loss, all_kept + loss),
        moment(0, held + in_block, all_kept + activations.in_block),
        moment(own - own_root, (lasting or in_use) + in_block, one_block),
        moment(own, lasting + in_embedding, 0),
    )
    return max(moments, key=lambda tensors: tensors.total)


@dataclass(frozen=True)
class _Activations:
    """The bytes of activations for one micro-batch."""

    kept: int
    """What each block keeps for its backward pass."""
    in_block: int
    """What one block needs in addition, during its backward pass."""
    in_loss: int
    mask: int


def _activations(recipe: Recipe, layout: ParallelDims, tokens: int, width: int) -> _Activations:
    model = recipe.model
    is_autocast = layout.per_replica == 1 and width != _FP32
    # A tensor group splits all but `whole`, the input and output of attention and of the MLP.
    whole = tokens * width * model.dim
    sizes = (*model.attention_widths, model.ffn_width)
    query, key, ffn = (tokens * width * size // layout.tensor for size in sizes)
    residual_fp32 = tokens * _FP32 * model.dim // layout.tensor
    residual = residual_fp32 if is_autocast else whole // layout.tensor
    norm = 2 * residual_fp32
    is_repeated = recipe.data.mask_documents or width == _FP32
    inputs = (5 if is_autocast else 2) * whole  # autocast makes a copy for each projection.
    everything = 2 * norm + inputs + 2 * query + 2 * (query if is_repeated else key) + 4 * ffn
    products = 2 * (whole + query + key + ffn)
    kept, recomputed = {
        "none": (everything, 0),
        "selective": (residual + products, everything - products),
        "full": (residual, everything),
    }[recipe.train.activation_checkpointing]
    return _Activations(
        kept=kept,
        in_block=recomputed + 2 * ffn + 2 * residual,
        in_loss=norm + 2 * whole + (residual if is_autocast or layout.tensor > 1 else 0),
        mask=tokens * model.seq_len * width if recipe.data.mask_documents else 0,
    )


def _micro_batches(recipe: Recipe, layout: ParallelDims) -> tuple[int, int]:
    """Return the size and the number of a worker's micro-batches in a step."""
    # The worker's samples are split into equal passes, which may be below `train.micro_batch`.
    share = -(-recipe.train.global_batch // layout.data_parallel)
    passes = -(-share // (recipe.train.micro_batch or share))
    return -(-share // passes), passes


def _block_parameters(model: ModelSection) -> int:
    return model.dim * (2 * sum(model.attention_widths) + 3 * model.ffn_width + 2)


def _root_parameters(model: ModelSection) -> int:
    """Count the parameters outside the blocks: the embedding, last norm and output layer."""
    return model.dim * (model.vocabulary * (1 if model.tie_embeddings else 2) + 1)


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


def device_budget(recipe: Recipe, gpu: GpuSpec, layout: ParallelDims) -> MemoryBudget:
    """Estimate the peak memory of each GPU."""
    parts = asdict(peak_tensors(recipe, layout))
    parts["reserve"] = int(ALLOCATOR_SHARE * sum(parts.values())) + RUNTIME_BYTES
    if gpu.shares_host_memory:
        parts["host"] = host_budget(recipe, gpu, layout).total // procs_per_node(recipe, gpu)
    return MemoryBudget(parts, gpu.memory_bytes)


def host_budget(recipe: Recipe, gpu: GpuSpec, layout: ParallelDims) -> MemoryBudget:
    """Estimate each node's host memory, for its processes, checkpoint staging and snapshots."""
    procs = procs_per_node(recipe, gpu)
    # The first few replicas share out the saving of one copy of the weights and both moments.
    savers = layout.per_replica * saving_replicas(recipe, layout.replicate)
    # Under DiLoCo each replica saves its own, and they split the outer weights and momentum.
    parameter_bytes = 12 * layout.replicate + 8 if recipe.is_diloco else 12
    state = min(procs, savers) * parameter_bytes * parameter_count(recipe.model) // savers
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
