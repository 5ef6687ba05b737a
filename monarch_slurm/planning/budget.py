"""What one layout needs of each device and each node, beside what they have."""

import re
from dataclasses import asdict, dataclass

from monarch_slurm.errors import InputError
from monarch_slurm.planning.device import parameter_count, peak_tensors
from monarch_slurm.recipe.layout import ParallelDims, requested_gpus, saving_replicas
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.gpus import GpuSpec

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
    # Under DiLoCo each replica has its own, and they share out the outer weights and momentum.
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
    given = recipe.slurm.extra_options.get("mem")
    if given is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", str(given).upper())):
        raise InputError(f"slurm.extra.mem is {given!r}. Write a size such as 480G, or 0 for all.")
    return int(match[1]) << 10 * (1 + "KMGT".index(match[2] or "M")) or None
