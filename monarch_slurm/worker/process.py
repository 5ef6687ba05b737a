"""What a worker's process holds. A healthy replica's lives on from one generation to the next."""

import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from monarch_slurm.actor import Actor, current_rank
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.node.gpu_probe import usable_gpu_count
from monarch_slurm.node.placement import prefer_memory
from monarch_slurm.node.service import place_worker
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.parallel.parallelize import limit_recompiling, load_compile_cache
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, replica_label
from monarch_slurm.rundir.outage import wait_until_present
from monarch_slurm.train.step import build_engine
from monarch_slurm.train.task import load_task
from monarch_slurm.worker.agent_side import are_predecessors_gone
from monarch_slurm.worker.protocol import (
    RANK_LOG_HEADER,
    Assignment,
    GpuNotFreedError,
    Report,
    in_step,
)

# The controller finds hangs. Collectives only need a limit that does not get there first.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_FREEING_SECONDS = 30
_RANKS_WITH_HEADERS = 64


def wants_header(recipe: Recipe, assignment: Assignment, rank: int) -> bool:
    """A header would make a log for every rank. In one that exists, it ends the earlier lines."""
    if assignment.first_rank + rank < _RANKS_WITH_HEADERS:
        return True
    replica = assignment.first_rank // assignment.layout.workers
    label = replica_label(replica) if recipe.has_separate_replicas else "rank"
    return os.path.exists(RunDir(recipe.run.dir or "").rank_log(rank, label))


def _free_gpu_bytes(device: torch.device, expected: int | None) -> int:
    """The driver frees a killed process's memory some time after its end."""
    if device.type != "cuda":
        return 0
    deadline = time.monotonic() + _FREEING_SECONDS
    while (free := torch.cuda.mem_get_info(device)[0]) < 0.9 * (expected or 0):
        if time.monotonic() > deadline:
            raise GpuNotFreedError(f"{device} has {free:,} bytes free, and had {expected:,}.")
        time.sleep(0.1)
    return int(free)


class WorkerProcess:
    def __init__(self, stored: StoredRecipe, assignment: Assignment, rank: int) -> None:
        self.turn = threading.Lock()
        """Held by the generation that it works for."""
        self.position: Position | None = None
        """None while it holds no state."""
        self.recent: list[Report] = []
        self.spoiled_by: str | None = None
        recipe, layout = stored.recipe, assignment.layout
        if not are_predecessors_gone():
            raise GpuNotFreedError("The node's last workers did not exit when they were killed.")
        if has_header := wants_header(recipe, assignment, rank):
            print(f"{RANK_LOG_HEADER}{rank} of {layout.workers}, pid {os.getpid()}, {time.ctime()}")
        self._sit_down(recipe, assignment, rank)
        if has_header:
            print(f"--- {self._seat}, {self._threads} thread(s)")
        device = self._device
        self.adopt_thread()
        self.free_gpu_bytes = _free_gpu_bytes(device, assignment.free_gpu_bytes)
        if recipe.train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        store = dist.TCPStore(*assignment.store, timeout=_COLLECTIVE_TIMEOUT)
        groups = init_mesh(store, layout, rank, device, _COLLECTIVE_TIMEOUT)
        if recipe.train.compile:
            load_compile_cache(RunDir(recipe.run.dir or "").compiled)
        wait_until_present(RunDir(recipe.run.dir or ""))  # or it would seem to have no frozen code
        with in_step(1):  # so that a bug in a task is tried only twice
            task = load_task(recipe) if recipe.run.task else CausalLMTask.of(stored, device)
            self.engine = build_engine(recipe, task, groups, assignment.shares)

    def _sit_down(self, recipe: Recipe, assignment: Assignment, rank: int) -> None:
        # torch's reading of the variable depends on the cores that it sees, so it comes first.
        by_variable = torch.get_num_threads() if os.environ.get("OMP_NUM_THREADS") else None
        on_gpu, count = assignment.device_type == "cuda", assignment.workers_per_machine
        gpus = usable_gpu_count() if on_gpu else 0
        slot = (assignment.first_rank + rank) % count
        self._seat = seat = place_worker(recipe, count, assignment.layout, gpus, slot)
        self._device = torch.device("cpu")
        if on_gpu:
            self._device = torch.device("cuda", slot if seat.device is None else seat.device)
        self._threads = recipe.cluster.threads_per_proc or by_variable or seat.threads

    def adopt_thread(self) -> None:
        """Each actor has a thread of its own, and these settings are a thread's."""
        torch.set_num_threads(self._threads)
        prefer_memory(self._seat)
        limit_recompiling()
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)


_resident: WorkerProcess | None = None
_building = threading.Lock()


def get_worker_process(stored: StoredRecipe, assignment: Assignment) -> WorkerProcess:
    """This process's, made by the first actor that asks."""
    global _resident
    with _building:
        rank = current_rank().rank % assignment.layout.workers
        _resident = _resident or WorkerProcess(stored, assignment, rank)
        return _resident


class JoiningWorker(Actor):
    """Makes a new replica's workers ready, while the others train on."""

    def __init__(self, stored: StoredRecipe, assignment: Assignment) -> None:
        get_worker_process(stored, assignment)
