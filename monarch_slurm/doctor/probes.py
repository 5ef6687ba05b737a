"""The doctor's workers, and the matrix multiply and all-reduce that they run on their devices.

Every wait has a deadline, and no worker's failure ends the checks.
"""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from monarch_slurm import actor
from monarch_slurm.actor import ActorError, Extent, Future, HostMesh, ProcMesh
from monarch_slurm.doctor.host_checks import transports_in
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.logs import printable
from monarch_slurm.spmd import init_process_group

if TYPE_CHECKING:
    import torch

K = TypeVar("K")
R = TypeVar("R")
Group: TypeAlias = tuple[str, ...]
"""The names of the nodes that take part in one all-reduce."""

MESSAGE_BYTES = {"cpu": 2 * 2**20, "cuda": 256 * 2**20}
_MULTIPLY_SECONDS = {"cpu": 0.1, "cuda": 1.0}
_REDUCTIONS = 6
START_SECONDS = 180
"""Importing torch from a cold file system can take minutes."""
_WORK_SECONDS = {"cpu": 60, "cuda": 180}
"""A GPU's first multiply or collective also loads its kernels, from that same file system."""
_SECONDS_A_NODE = 0.5


@dataclass(frozen=True)
class MatmulResult:
    """The speed of a device's matrix multiply, or what was wrong with it."""

    problem: str | None
    flops: float = 0.0
    peak_flops: float | None = None


@dataclass(frozen=True)
class AllReduceResult:
    """One rank's timings of the all-reduces, and the transports that RCCL chose."""

    seconds: list[float]
    is_right: bool
    transports: set[str]


def prepare(kind: str, logs: Path) -> None:
    """Set a worker up. RCCL reads its variables once, so this must precede any process group."""
    log = logs / f"rccl-{actor.current_runtime().host_name}-{os.getpid()}.log"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
    import torch

    if kind == "cpu":
        torch.set_num_threads(1)  # This lets nodes be compared core for core.


def multiply(kind: str) -> MatmulResult:
    """Check and time a matrix multiply on this worker's device."""
    from monarch_slurm.node.gpu_probe import check_matmul, measure_flops
    from monarch_slurm.train.devices import device_peak_flops

    device = _own_device(kind)
    if problem := check_matmul(device):
        return MatmulResult(problem)
    flops = measure_flops(device, _MULTIPLY_SECONDS[kind])
    return MatmulResult(None, flops, device_peak_flops(device))


def all_reduce(kind: str) -> AllReduceResult:
    """Time all-reduces over the default group, try a second group, and destroy both."""
    import torch
    import torch.distributed as dist

    device, ranks = _own_device(kind), dist.get_world_size()
    values = torch.empty(MESSAGE_BYTES[kind] // 4, device=device)
    expected = sum(1 + rank % 7 for rank in range(ranks))
    seconds, is_right = [], True
    for _ in range(_REDUCTIONS):
        values.fill_(1 + dist.get_rank() % 7)
        values[0].item()  # Reading a value waits for the device.
        began = time.perf_counter()
        dist.all_reduce(values)
        values[0].item()
        seconds.append(time.perf_counter() - began)
        is_right &= bool((values == expected).all())
    # Training uses several groups at once, and some fabrics hang only in the second.
    # This also keeps any rank from leaving while another is being timed.
    values.fill_(1)
    dist.all_reduce(values, group=dist.new_group())
    is_right &= bool((values == ranks).all())
    dist.destroy_process_group()
    log = Path(os.environ["NCCL_DEBUG_FILE"])
    text = log.read_text(errors="replace") if log.exists() else ""
    return AllReduceResult(seconds, is_right, transports_in(text))


def _own_device(kind: str) -> "torch.device":
    import torch

    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device(kind, actor.current_runtime().local_rank)
    torch.cuda.set_device(device)  # The device is set per thread, and each call has a new thread.
    return device


@dataclass(frozen=True)
class FailedCall:
    """Stands in for the answer of a call that raised or timed out."""

    reason: str


def collect(futures: Mapping[K, Future[R]], seconds: float) -> dict[K, R | FailedCall]:
    """Wait up to `seconds` in all for the futures, and return each one's answer or failure."""
    deadline = time.monotonic() + seconds
    answers: dict[K, R | FailedCall] = {}
    for key, future in futures.items():
        try:
            answers[key] = future.get(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            answers[key] = FailedCall(f"no answer came in {seconds:g} s")
        except Exception as error:
            cause = error.exception if isinstance(error, ActorError) else error
            answers[key] = FailedCall(printable(" ".join(str(cause).split()))[:500] or repr(cause))
    return answers


class ProbeWorkers:
    """One worker for each device of the job. The workers of a failed probe are replaced."""

    def __init__(self, hosts: Mapping[str, int], kind: str, per_node: int, rundir: RunDir) -> None:
        self.kind = kind
        self.per_node = per_node
        self.failures: dict[Group, str] = {}
        """The reason for each group's most recent failed all-reduce."""
        self.wrong_sums: list[Group] = []
        """The groups that gave a wrong sum. They stay listed even if a retry is correct."""
        self.transports: dict[str, set[str]] = defaultdict(set)
        self._hosts = hosts
        self._rundir = rundir
        self._procs: dict[str, ProcMesh] = {}

    def start(self, nodes: Sequence[str]) -> dict[str, FailedCall]:
        """Start workers on the nodes that have none. Returns the nodes on which that failed."""
        starting = {}
        for node in set(nodes) - self._procs.keys():
            host = HostMesh.from_ids([self._hosts[node]])
            self._procs[node] = host.spawn_procs({"gpus": self.per_node}, name=node)
            procs = self._procs[node].proc_ids
            starting[node] = actor.run_on_procs(procs, prepare, self.kind, self._rundir.logs)
        answers = collect(starting, START_SECONDS)
        failed = {node: call for node, call in answers.items() if isinstance(call, FailedCall)}
        self.stop(list(failed))
        return failed

    def stop(self, nodes: Sequence[str]) -> None:
        for node in nodes:
            with contextlib.suppress(KeyError):
                self._procs.pop(node).kill()

    def multiply(self, devices: Sequence[tuple[str, int]]) -> dict[tuple[str, int], MatmulResult]:
        """Run the matrix multiply on each device, given as its node and its number there."""
        failed = self.start([node for node, _ in devices])
        asked = {
            (node, index): actor.run_on_proc(self._procs[node].proc_id(index), multiply, self.kind)
            for node, index in devices
            if node not in failed
        }
        answers = collect(asked, _WORK_SECONDS[self.kind])
        results = {}
        for device in devices:
            answer = failed.get(device[0]) or answers[device]
            if isinstance(answer, FailedCall):
                self.stop([device[0]])
                answer = MatmulResult(f"its worker failed: {answer.reason}")
            results[device] = answer
        return results

    def all_reduce(self, groups: Sequence[Group]) -> list[float]:
        """Return each group's bus bandwidth in bytes a second, or 0 if its all-reduce failed."""
        failed = self.start([node for group in groups for node in group])
        seconds = _WORK_SECONDS[self.kind] + _SECONDS_A_NODE * max(map(len, groups))
        ready = [group for group in groups if not failed.keys() & set(group)]
        answers = collect({group: self._reduce(group, seconds) for group in ready}, seconds)
        unstarted = FailedCall("its workers did not start")
        return [self._bandwidth(group, answers.get(group, unstarted)) for group in groups]

    def _reduce(self, group: Group, seconds: float) -> Future[list[AllReduceResult]]:
        members = [proc for node in group for proc in self._procs[node].proc_ids]
        mesh = ProcMesh(Extent(["ranks"], [len(members)]), members)
        backend = "gloo" if self.kind == "cpu" else "nccl"

        def work() -> list[AllReduceResult]:
            init_process_group(mesh, backend, timedelta(seconds=2 * seconds)).get()
            return actor.run_on_procs(members, all_reduce, self.kind).get()

        return actor.run_in_background(work)

    def _bandwidth(self, group: Group, answer: list[AllReduceResult] | FailedCall) -> float:
        if not isinstance(answer, FailedCall) and not all(rank.is_right for rank in answer):
            self.wrong_sums.append(group)
            answer = FailedCall("the sum was wrong")
        if isinstance(answer, FailedCall):
            self.failures[group] = answer.reason
            self.stop(group)
            return 0.0
        for rank, reduced in enumerate(answer):
            self.transports[group[rank // self.per_node]] |= reduced.transports
        seconds: float = min(map(max, zip(*(rank.seconds for rank in answer), strict=True)))
        # This is rccl-tests' bus bandwidth, which is comparable between groups of any size.
        return MESSAGE_BYTES[self.kind] * 2 * (1 - 1 / len(answer)) / seconds
