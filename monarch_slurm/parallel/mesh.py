"""Creates the default process group and the DeviceMesh of a layout."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from monarch_slurm.fault_points import FaultPoint, reach
from monarch_slurm.recipe.parallel_dims import ParallelDims


@dataclass(frozen=True)
class WorkerMesh:
    """A rank's device, and its process groups along each axis of parallelism."""

    layout: ParallelDims
    rank: int
    device: torch.device
    mesh: DeviceMesh | None
    """Its dimensions are those of `replicate`, `shard` and `tensor` that are in use."""

    def along(self, name: str) -> DeviceMesh | None:
        """This rank's one-dimensional mesh along an axis, or None if that axis is not in use."""
        mesh = self.mesh
        return mesh[name] if mesh and name in (mesh.mesh_dim_names or ()) else None


def init_mesh(
    store: dist.Store, layout: ParallelDims, rank: int, device: torch.device, timeout: timedelta
) -> WorkerMesh:
    """Join the default process group, and build the mesh over it."""
    reach(FaultPoint.PROCESS_GROUP_INIT)
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",  # torch's name for RCCL is nccl
        store=store,
        rank=rank,
        world_size=layout.workers,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    groups = build_mesh(layout, rank, device, timeout)
    # A group's first collective can hang on RCCL, so run it now, while start-up is watched.
    own = groups.mesh.get_all_groups() if groups.mesh else []
    for group in dict.fromkeys([dist.group.WORLD, *own]):
        dist.all_reduce(torch.zeros(1, device=device), group=group)
    return groups


def build_mesh(
    layout: ParallelDims, rank: int, device: torch.device, timeout: timedelta
) -> WorkerMesh:
    """Build the mesh group by group, because `init_device_mesh` would ignore the timeout."""
    sizes = {"replicate": layout.replicate, "shard": layout.shard, "tensor": layout.tensor}
    # Tensor parallelism always needs FSDP, which casts the weights and sums the norms' gradients.
    used = {
        n: size for n, size in sizes.items() if size > 1 or (n == "shard" and layout.tensor > 1)
    }
    if not used:
        return WorkerMesh(layout, rank, device, None)
    grid = torch.arange(layout.workers).view(*used.values())

    def own_group(partition: list[list[int]]) -> Any:
        if len(partition) == 1:
            return dist.group.WORLD
        if device.type == "cuda":  # one collective creates all the groups at once
            return dist.split_group(split_ranks=partition, timeout=timeout)
        return dist.new_subgroups_by_enumeration(partition, timeout)[0]

    own = [
        own_group(grid.movedim(dimension, -1).reshape(-1, size).tolist())
        for dimension, size in enumerate(used.values())
    ]
    mesh = DeviceMesh.from_group(own, device.type, grid, mesh_dim_names=tuple(used))
    return WorkerMesh(layout, rank, device, mesh)
