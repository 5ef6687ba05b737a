"""Process groups, sharding, and the sum of gradients over replicas."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import TCPStore
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from monarch_slurm.recipe.layout import Layout
from monarch_slurm.train.llama import Llama

_BUCKET_BYTES = 64 * 1024 * 1024


@dataclass(frozen=True)
class Groups:
    layout: Layout
    rank: int
    device: torch.device
    shards: DeviceMesh | None
    """The ranks of this rank's replica, if there is more than one."""
    replicas: dist.ProcessGroup | None
    """The ranks that hold the same shard as this one, if there is more than one."""


def join_groups(
    store: TCPStore, layout: Layout, rank: int, device: torch.device, timeout: timedelta
) -> Groups:
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",  # torch's name for RCCL is nccl
        store=store,
        rank=rank,
        world_size=layout.workers,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )

    def own_group(partition: list[list[int]]) -> dist.ProcessGroup | None:
        if len(partition[0]) == 1:
            return None
        if len(partition) == 1:
            return dist.group.WORLD
        group: dist.ProcessGroup = dist.new_subgroups_by_enumeration(partition, timeout)[0]
        return group

    grid = torch.arange(layout.workers).view(layout.replicate, layout.shard)
    shard_group = own_group(grid.tolist())
    shards = DeviceMesh.from_group(shard_group, device.type) if shard_group else None
    replicas = own_group(grid.T.tolist())
    for group in dict.fromkeys([dist.group.WORLD, shard_group, replicas]):
        if group:  # first collectives are known to hang on RCCL, and now is when we watch for it
            dist.all_reduce(torch.zeros(1, device=device), group=group)
    return Groups(layout, rank, device, shards, replicas)


def shard_model(model: Llama, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    # Casting a block's inputs would round the rotary table.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the global token count, so gradients are summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sum_over_replicas(gradients: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    """In place, and in a fixed order. torch's DDP changes it after a step, so resumes inexactly."""
    for bucket in _buckets(gradients):
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=group)
        parts = flat.split([gradient.numel() for gradient in bucket])
        torch._foreach_copy_(
            bucket, [part.view_as(old) for part, old in zip(parts, bucket, strict=True)]
        )


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
