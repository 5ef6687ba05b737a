"""Runs the real engine on fake tensors as rank 0 of a fake world, under torch's memory tracker."""

import gc
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import numpy
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes

from monarch_slurm.data.dataset import TokenBatch
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.parallel.mesh import build_mesh
from monarch_slurm.planning.memory_model import micro_batch_of, peak_tensors
from monarch_slurm.planning.planner import named_gpu
from monarch_slurm.planning.search import best_plan
from monarch_slurm.planning.traces import shared_tracer
from monarch_slurm.train.step import build_engine

CPU = torch.device("cpu")


class Zeros:
    per_epoch, validation_count = 1, 0

    def __init__(self, recipe):
        self._length, self._is_masked = recipe.model.seq_len, recipe.data.mask_documents
        self._is_masked |= recipe.data.pack

    def training(self, numbers):
        tokens = numpy.zeros((len(numbers), self._length + 1), numpy.int64)
        return TokenBatch(
            tokens, None, tokens[:, 1:].astype(numpy.int32) if self._is_masked else None
        )


class TaskWithoutFiles(CausalLMTask):
    def restore_constants(self, model):
        pass

    def load_frozen_base(self, model):
        pass


class TotalTracker(MemTracker):
    """Without the accounts by module, which refuse a second forward pass."""

    def _pre_fw_hook(self, *_):
        pass

    _post_fw_hook = _pre_bw_hook = _post_bw_hook = _pre_fw_hook


@shared_tracer()
def estimated_and_traced(recipe):
    """The planned layout, and the bytes of its peak by the estimate and by the tracker."""
    plan = best_plan(recipe, named_gpu(recipe), recipe.cluster.nodes)
    estimate = peak_tensors(plan.recipe, plan.layout).total
    return plan.layout, estimate, traced_peak(plan.recipe, plan.layout)


def traced_peak(recipe, layout):
    train = recipe.train
    precision = "bf16" if train.precision == "auto" else train.precision  # as on a GPU
    # A third micro-batch would repeat the second.
    micro_batch = micro_batch_of(recipe, layout)
    samples = min(train.global_batch, 2 * micro_batch * layout.data_parallel)
    train = replace(train, precision=precision, global_batch=samples, micro_batch=micro_batch)
    optimizer = replace(recipe.optimizer, schedule_steps=train.steps)
    recipe = replace(recipe, train=train, optimizer=optimizer)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.workers)
    gc.disable()  # so that what only the collector frees counts, and counts every time
    try:
        groups = build_mesh(layout, 0, CPU, timedelta(minutes=1))
        with (
            _outside_the_trace(DeviceMesh, "_concatenate"),  # needs real tensors of ranks
            # DTensor finds shapes with whole tensors that a real run never allocates.
            _outside_the_trace(ShardingPropagator, "_propagate_tensor_meta_non_cached"),
            patch.object(FakeTensor, "is_cuda", True),  # for the attention that a GPU runs
            patch("torch.backends.cuda.can_use_flash_attention", return_value=True),
            FakeTensorMode(allow_non_fake_inputs=True),
        ):
            # Fake weights leave the meta device by a swap, which refuses one with a weak reference.
            # The fake mode keeps those unless an earlier trace has left the shape in its cache.
            with patch("weakref.getweakrefs", return_value=[]):
                engine = build_engine(recipe, TaskWithoutFiles(recipe, Zeros(recipe)), groups)
            tracker = TotalTracker()
            tracker.track_external(*engine.state.tensors().values(), *engine.model.parameters())
            with tracker:
                engine.step(1, engine.read(1))
        return tracker.get_tracker_snapshot("peak")[CPU]["Total"]
    finally:
        gc.enable()
        dist.destroy_process_group()


def _outside_the_trace(owner, name):
    """Without the fake mode, and without the tracker, which in torch 2.10 would count it."""
    return patch.object(owner, name, _disable_current_modes()(getattr(owner, name)))
