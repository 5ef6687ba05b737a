"""What a worker finds out and prints before it joins the others."""

import torch

from monarch_slurm import load_recipe
from monarch_slurm.node.gpu_probe import usable_gpu_count
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.rundir import RunDir, replica_label
from monarch_slurm.worker.process import wants_header
from monarch_slurm.worker.protocol import Assignment
from tests.support.runs import TINY


def test_a_late_rank_has_a_header_only_in_a_log_that_exists(tmp_path):
    def heads(rank, layout, first_rank=0, *settings):
        assignment = Assignment(
            layout=layout,
            first_rank=first_rank,
            shares=128,
            device_type="cpu",
            workers_per_machine=8,
            store=("", 0),
            free_gpu_bytes=None,
        )
        return wants_header(load_recipe(TINY, [f"run.dir={tmp_path}", *settings]), assignment, rank)

    (rundir := RunDir(tmp_path)).create()
    rundir.rank_log(100).touch()
    rundir.rank_log(3, replica_label(9)).touch()
    assert [heads(rank, ParallelDims(16, 8)) for rank in (63, 64, 100)] == [True, False, True]
    apart = [
        heads(3, ParallelDims(1, 8), 8 * number, "recovery.scope=replica") for number in (7, 8, 9)
    ]
    assert apart == [True, False, True]


def test_gpus_are_counted_by_the_runtime_and_not_by_torchs_reading_of_the_masks(monkeypatch):
    """Synthetic: ROCR_VISIBLE_DEVICES names eight, of which CUDA_VISIBLE_DEVICES leaves two."""
    counts = [8]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: counts.append(2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: counts[-1])
    assert usable_gpu_count() == 2
