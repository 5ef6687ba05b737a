"""Counts, tests and times GPUs with matrix multiplies. Run as a program, it tests every GPU."""

import gc
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from monarch_slurm.actor.host import die_with_parent

_EXACT_DEPTH = 256
"""bf16 represents every integer up to this exactly, so no order of summation causes rounding."""
_TIMED_SIZE_ON_GPU = 8192
"""Large enough for a GPU to reach its peak rate."""


def usable_gpu_count() -> int:
    """Counts the GPUs by starting the GPU runtime, so the caller must not fork afterwards.

    Before the runtime starts, torch counts by amdsmi and its own reading of the masks, which
    ignores CUDA_VISIBLE_DEVICES beside ROCR_VISIBLE_DEVICES.
    """
    if not torch.cuda.is_available():
        return 0
    torch.cuda.init()
    return torch.cuda.device_count()


def check_matmul(device: torch.device, size: int = 512) -> str | None:
    """Multiplies matrices whose product is known exactly. Returns what went wrong, or None."""
    generator = torch.Generator().manual_seed(0)
    left = torch.randint(-1, 2, (size, _EXACT_DEPTH), generator=generator)
    right = torch.randint(-1, 2, (_EXACT_DEPTH, size), generator=generator)
    expected = left.double() @ right.double()
    for dtype in dict.fromkeys((torch.float32, _training_dtype(device))):
        try:
            product = (left.to(device, dtype) @ right.to(device, dtype)).cpu()
        except RuntimeError as error:
            first_line = str(error).strip().partition("\n")[0]
            return f"a matrix multiply failed: {first_line}"
        if wrong := int((product != expected).sum()):
            return f"{wrong} of {size * size} values of a {dtype} matrix multiply are wrong"
    return None


def _training_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def measure_flops(device: torch.device, seconds: float) -> float:
    """Returns the rate of the fastest multiply in `seconds`, as other work can only slow one."""
    is_gpu = device.type == "cuda"
    size, repeats = (_TIMED_SIZE_ON_GPU, 4) if is_gpu else (256, 1)
    left, right = torch.randn(2, size, size, device=device, dtype=_training_dtype(device))
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 4 or time.perf_counter() < deadline:
        began = time.perf_counter()
        for _ in range(repeats):
            torch.mm(left, right)
        if is_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return 2 * size**3 * repeats / min(times)


def _try_every_gpu() -> list[str | None]:
    torch.set_num_threads(1)  # or each device's thread would start one more for every core
    devices = [torch.device("cuda", index) for index in range(usable_gpu_count())]
    if not devices:
        return []
    first = check_matmul(devices[0])  # done first, so that threads do not race to load BLAS
    with ThreadPoolExecutor(len(devices)) as threads:  # starting a device takes most of the time
        return [first, *threads.map(check_matmul, devices[1:])]


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    gc.freeze()  # or the collector would go over all of torch's objects at exit, as the node waits
    print(f"\nverdicts: {json.dumps(_try_every_gpu())}", flush=True)
