"""How a recipe's workers are arranged into replicas, shards and tensor groups."""

from collections.abc import Sequence
from dataclasses import dataclass

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.phases import batch_sizes
from monarch_slurm.recipe.schema import Recipe

MAX_SAVERS = 8
"""The most replicas that save. More would make a checkpoint's files grow with the job's size."""


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis of parallelism, and all arithmetic on ranks.

    Ranks count through a tensor-parallel group first, then through the shards, and then through
    the replicas. A replica is a set of ranks that together hold one whole copy of the model.
    """

    replicate: int
    shard: int
    tensor: int = 1

    @property
    def workers(self) -> int:
        """The world size."""
        return self.replicate * self.per_replica

    @property
    def per_replica(self) -> int:
        """The number of ranks in one replica."""
        return self.shard * self.tensor

    @property
    def data_parallel(self) -> int:
        """The number of shares of a batch. A tensor-parallel group works on one share together."""
        return self.replicate * self.shard

    def replica_of(self, rank: int) -> int:
        return rank // self.per_replica

    def rank_in_replica(self, rank: int) -> int:
        return rank % self.per_replica

    def share_of(self, rank: int, replicas: Sequence[int]) -> int:
        """The rank's data-parallel index, if only these replicas share out a batch."""
        shard = self.rank_in_replica(rank) // self.tensor
        return replicas.index(self.replica_of(rank)) * self.shard + shard

    def tensor_leader(self, rank: int) -> int:
        """The first rank of this rank's tensor-parallel group."""
        return rank - rank % self.tensor

    def ranks_of(self, replica: int) -> range:
        return range(replica * self.per_replica, (replica + 1) * self.per_replica)

    def peers_of(self, rank: int) -> range:
        """By replica, the rank that holds the same part of the model as this one."""
        return range(self.rank_in_replica(rank), self.workers, self.per_replica)


def saving_replicas(recipe: Recipe, replicas: int) -> int:
    """How many replicas take part in a save. Under DiLoCo all do, as each has state of its own."""
    return replicas if recipe.is_diloco else min(replicas, MAX_SAVERS)


def requested_gpus(recipe: Recipe) -> int:
    """The number of GPUs per node that the recipe asks Slurm for."""
    return int((recipe.slurm.gpus_per_node or "0").rpartition(":")[2])


def strategy_of(recipe: Recipe) -> str:
    """`ddp`, `fsdp` or `hsdp`. A strategy that is still `auto` here was not planned for a GPU."""
    parallel = recipe.parallel
    if parallel.strategy not in ("auto", "diloco"):
        return parallel.strategy
    return (
        "hsdp" if parallel.replicate or parallel.shard or recipe.has_separate_replicas else "fsdp"
    )


def plan_layout(recipe: Recipe, nodes: int, procs_per_node: int) -> ParallelDims:
    """Arrange the workers as the recipe's `parallel` section asks, or raise InputError."""
    parallel, strategy = recipe.parallel, strategy_of(recipe)
    workers, tensor = nodes * procs_per_node, parallel.tensor or 1
    have = f"{workers} worker(s) (cluster.nodes {nodes} x cluster.procs_per_node {procs_per_node})"
    if workers % tensor:
        raise InputError(f"parallel.tensor ({tensor}) does not divide the {have}. Change it.")
    shares = workers // tensor
    if tensor > 1:
        have = f"{shares} group(s) of parallel.tensor ({tensor}) in {have}"
    if strategy == "hsdp":
        is_only_node = nodes == 1 and recipe.has_separate_replicas
        on_a_node = 1 if is_only_node else max(procs_per_node // tensor, 1)
        shard = parallel.shard or (
            shares // parallel.replicate if parallel.replicate else on_a_node
        )
    else:
        shard = 1 if strategy == "ddp" else shares
    layout = ParallelDims(shares // max(shard, 1), shard, tensor)
    if (
        layout.workers != workers
        or parallel.shard not in (None, layout.shard)
        or parallel.replicate not in (None, layout.replicate)
    ):
        rule = {
            "ddp": f"ddp means replicate={shares} and shard=1; hsdp mixes the two",
            "fsdp": f"fsdp means replicate=1 and shard={shares}; hsdp mixes the two",
            "hsdp": f"Their product must be {shares}",
        }[strategy]
        raise InputError(
            f"parallel.replicate ({parallel.replicate or 'auto'}) x parallel.shard "
            f"({parallel.shard or 'auto'}) does not fit {have}. {rule}. "
            "Change them, or set them to auto."
        )
    for key, size in batch_sizes(recipe).items():
        if size < shares:
            raise InputError(
                f"{key} ({size}) is smaller than the {have}, and each needs a sample. "
                "Raise it, or use fewer workers."
            )
    if recipe.has_separate_replicas:
        _check_replicas(recipe, layout, procs_per_node)
    return layout


def _check_replicas(recipe: Recipe, layout: ParallelDims, procs_per_node: int) -> None:
    mode = "parallel.strategy=diloco" if recipe.is_diloco else "recovery.scope=replica"
    if layout.replicate < 2:
        raise InputError(
            f"{mode} needs two replicas or more, and {layout.workers} worker(s) make one. Add "
            "workers, or set parallel.replicate, with a parallel.strategy other than fsdp."
        )
    if recipe.recovery.min_replicas > layout.replicate:
        raise InputError(
            f"recovery.min_replicas is more than the {layout.replicate} replicas. Lower it."
        )
    if layout.per_replica % procs_per_node and procs_per_node % layout.per_replica:
        raise InputError(
            f"With {mode}, a replica has whole nodes or an even part of one, but it has "
            f"{layout.per_replica} workers and a node {procs_per_node}. Change parallel.shard."
        )


def plan_shrunk_layout(
    recipe: Recipe, wanted: int, left: int, procs_per_node: int
) -> ParallelDims | None:
    """Plan for as many of the `left` nodes as make whole replicas. FSDP can use any number."""
    full = plan_layout(recipe, wanted, procs_per_node)
    for nodes in range(left, (recipe.cluster.min_nodes or wanted) - 1, -1):
        workers = nodes * procs_per_node
        if strategy_of(recipe) == "fsdp" and workers % full.tensor == 0:
            return ParallelDims(1, workers // full.tensor, full.tensor)
        if workers % full.per_replica == 0:
            return ParallelDims(workers // full.per_replica, full.shard, full.tensor)
    return None


def uneven_parts(recipe: Recipe, tensor: int) -> list[str]:
    """The `model` keys whose values a tensor-parallel group of this size cannot split evenly."""
    model = recipe.model
    sizes = {
        "heads": model.heads,
        "kv_heads": model.kv_heads or model.heads,
        "ffn_dim": model.ffn_width,
        "seq_len": model.seq_len,
    }
    return [f"model.{name} ({size})" for name, size in sizes.items() if size % tensor]
