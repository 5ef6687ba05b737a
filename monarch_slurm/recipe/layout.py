"""How a recipe's workers are arranged into replicas and shards."""

from dataclasses import dataclass

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe


@dataclass(frozen=True)
class Layout:
    """Rank r holds shard `r % shard` of replica `r // shard`."""

    replicate: int
    shard: int

    @property
    def workers(self) -> int:
        return self.replicate * self.shard


def requested_gpus(recipe: Recipe) -> int:
    """GPUs a node that the recipe asks Slurm for."""
    return int((recipe.slurm.gpus_per_node or "0").rpartition(":")[2])


def plan_layout(recipe: Recipe, nodes: int, procs_per_node: int) -> Layout:
    parallel = recipe.parallel
    workers = nodes * procs_per_node
    have = f"{workers} worker(s) (cluster.nodes {nodes} x cluster.procs_per_node {procs_per_node})"
    if parallel.strategy == "hsdp":
        shard = parallel.shard or (
            workers // parallel.replicate if parallel.replicate else procs_per_node
        )
    else:
        shard = 1 if parallel.strategy == "ddp" else workers
    layout = Layout(workers // max(shard, 1), shard)
    if (
        layout.workers != workers
        or parallel.shard not in (None, layout.shard)
        or parallel.replicate not in (None, layout.replicate)
    ):
        rule = {
            "ddp": f"ddp means replicate={workers} and shard=1; hsdp mixes the two",
            "fsdp": f"fsdp means replicate=1 and shard={workers}; hsdp mixes the two",
            "hsdp": f"Their product must be {workers}",
        }[parallel.strategy]
        raise InputError(
            f"parallel.replicate ({parallel.replicate or 'auto'}) x parallel.shard "
            f"({parallel.shard or 'auto'}) does not fit {have}. {rule}. "
            "Change them, or set them to auto."
        )
    if recipe.train.global_batch < workers:
        raise InputError(
            f"train.global_batch ({recipe.train.global_batch}) is smaller than the {have}, and "
            "each needs a sample. Raise it, or use fewer workers."
        )
    return layout


def plan_shrunk_layout(
    recipe: Recipe, wanted: int, left: int, procs_per_node: int
) -> Layout | None:
    """On as many of the nodes that are left as make whole replicas. FSDP shards over any number."""
    shard = plan_layout(recipe, wanted, procs_per_node).shard
    for nodes in range(left, (recipe.cluster.min_nodes or wanted) - 1, -1):
        workers = nodes * procs_per_node
        if recipe.parallel.strategy == "fsdp":
            return Layout(1, workers)
        if workers % shard == 0:
            return Layout(workers // shard, shard)
    return None
