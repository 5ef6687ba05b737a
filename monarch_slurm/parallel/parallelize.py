"""Lays tensor parallelism, recomputation, compiling and sharding over a model, in that order.

Keeps what torch.compile made in the run directory. Its own cache is on a node's local disk.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from monarch_slurm import compat
from monarch_slurm.errors import InputError
from monarch_slurm.parallel.mesh import WorkerMesh
from monarch_slurm.rundir import replace_file
from monarch_slurm.train.seeding import seed_randomness
from monarch_slurm.train.task import Task

_aten = torch.ops.aten
_COSTLY_OPERATIONS = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten.convolution.default,
    *compat.attention_operators(),
]


def build_model(task: Task, groups: WorkerMesh, weight_dtype: torch.dtype | None) -> nn.Module:
    """On its device. With sharding, the passes use copies of the weights in `weight_dtype`."""
    train = task.recipe.train
    seed_randomness(task.recipe.run.seed, "model")  # so that every rank builds the same
    model = task.model()
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise InputError("run.task: model() must return an nn.Module with parameters to train.")
    is_unset = any(parameter.is_meta for parameter in model.parameters())
    if is_unset and type(task).initialize is Task.initialize:
        raise InputError("run.task: the model is on the meta device, so define initialize(model).")
    _turn_off_obstacles(model, train.activation_checkpointing)
    if tensor_group := groups.along("tensor"):
        compat.tell_embedding_masks_apart()
        task._split_layers(model, tensor_group)
    if train.compile:
        compat.cache_recomputed_graphs()
    blocks = list(dict.fromkeys(task.blocks(model)))
    for block in blocks or [model]:
        if train.compile or train.activation_checkpointing != "none":
            forward = _recomputing(block, train.activation_checkpointing)
            # Dynamic shapes would make the kernels depend on which sizes came before.
            forward = torch.compile(forward, dynamic=False) if train.compile else forward
            block.forward = MethodType(forward, block)  # a deep copy gets its own
    if shards := groups.along("shard"):
        _shard(model, blocks, shards, weight_dtype, task.recipe.parallel.zero_stage)
    return _allocated(model, groups.device) if is_unset else model.to(groups.device)


def _turn_off_obstacles(model: nn.Module, recomputation: str) -> None:
    """None of these changes what the model computes."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # gradients are summed and sharded as dense ones
        if recomputation == "selective" and vars(module).get("inplace"):
            vars(module)["inplace"] = False  # it would overwrite a result that is kept
        if recomputation != "none" and hasattr(config := vars(module).get("config"), "use_cache"):
            config.use_cache = False  # type: ignore[union-attr]  # Hugging Face's would fill twice


def _recomputing(block: nn.Module, mode: str) -> Any:
    forward = type(block).forward
    if mode == "none":
        return forward
    options: dict[str, Any] = {"use_reentrant": False}
    if mode == "selective":
        options["context_fn"] = partial(create_selective_checkpoint_contexts, _COSTLY_OPERATIONS)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, **options, **kwargs)

    return recomputed


def _shard(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype | None,
    zero_stage: int,
) -> None:
    # Casting a block's inputs would round the rotary table.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
    uses = _uses(model)
    # A weight that is tied to one elsewhere must be sharded with it, by the root.
    apart = [block for block in blocks if all(uses[p] == n for p, n in _uses(block).items())]
    for module in (*apart, model):
        fully_shard(
            module,
            mesh=mesh,
            mp_policy=precision,
            reshard_after_forward=zero_stage == 3 and module is not model,
            ignored_params=scalars,
        )
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the size of the global batch, so gradients are summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
        compat.reduce_unused_parameters(module)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def _allocated(model: nn.Module, device: torch.device) -> nn.Module:
    """As `to_empty`, but what the task has already set, such as a constant buffer, is kept."""
    named = list(model.named_parameters(remove_duplicate=False))
    first_names = {id(weight): name for name, weight in reversed(named)}
    compat.convert_tensors(
        model, lambda t: torch.zeros_like(t, device=device) if t.is_meta else t.to(device)
    )
    for name, weight in named:
        if (first := first_names[id(weight)]) != name:  # leaving the meta device unties them
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, model.get_parameter(first))
    return model


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward leaves weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


_MOST_SHAPES = 64


def limit_recompiling() -> None:
    """For this thread. Past the limit torch would run eagerly, so rounding would follow history."""
    compat.fail_after_recompiles(_MOST_SHAPES)


def load_compile_cache(path: Path) -> None:
    """Entries are found by a hash of code, shapes and versions, so stale ones are harmless."""
    try:
        torch.compiler.load_cache_artifacts(path.read_bytes())
    except FileNotFoundError:
        pass
    except Exception as error:
        print(f"Compiling anew, as {path} cannot be used: {error!r}")


def save_compile_cache(path: Path) -> None:
    if made := torch.compiler.save_cache_artifacts():
        with contextlib.suppress(OSError):
            replace_file(path, made[0], durable=False)
