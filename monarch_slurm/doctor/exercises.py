"""What the doctor's workers do, each on its own device. torch is imported only there."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from monarch_slurm.actor import runtime
from monarch_slurm.doctor.transport import transports_in

if TYPE_CHECKING:
    import torch

MESSAGE_BYTES = {"cpu": 2 * 2**20, "cuda": 256 * 2**20}
_MULTIPLY_SECONDS = {"cpu": 0.1, "cuda": 1.0}
_REDUCTIONS = 6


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
    here = runtime.current_runtime()
    log = logs / f"rccl-{here.host_name}-{os.getpid()}.log"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE=str(log))
    import torch

    if kind == "cpu":
        torch.set_num_threads(1)  # nodes are compared core to core


def multiply(kind: str) -> MatmulResult:
    """Check and time a matrix multiply on this worker's device."""
    from monarch_slurm.node.matmul import check_matmul, measure_flops
    from monarch_slurm.train.devices import device_peak_flops

    device = _own_device(kind)
    if problem := check_matmul(device):
        return MatmulResult(problem)
    return MatmulResult(
        None, measure_flops(device, _MULTIPLY_SECONDS[kind]), device_peak_flops(device)
    )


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
        values[0].item()  # waits for the device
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
    device = torch.device(kind, int(runtime.current_runtime().proc.rpartition("/")[2]))
    torch.cuda.set_device(device)  # The device is set per thread, and each call has a new thread.
    return device
