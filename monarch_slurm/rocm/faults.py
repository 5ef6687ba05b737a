"""Explains the error messages with which ROCm and RCCL end a worker, and what to do about each."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal[
    "hardware", "software", "out_of_memory", "mask", "gfx_target", "setting", "victim"
]


@dataclass(frozen=True)
class GpuFault:
    """One kind of message: the regular expression that finds it, its meaning, and the fix."""

    kind: Kind
    pattern: str
    meaning: str
    fix: str


_FIND_KERNEL = "To find the kernel, run with env.AMD_SERIALIZE_KERNEL=3."
_FIND_CULPRIT = "Look in the other ranks' logs for one that lacks this message."
_LESS_MEMORY = "Lower the micro-batch (train.micro_batch), then resume."
RUNTIME_ERROR = r"\b(HIP|CUDA) error"
"""ROCm builds of torch print either word, depending on their release."""

# The first match wins, so causes are listed before the errors that they usually set off.
_FAULTS = (
    GpuFault(
        "hardware",
        r"Reason: [DS]RAM ECC failure|HW Exception by GPU.{0,200}reason ?: ?ECC|uncorrectable ECC",
        "This is a hardware fault: the GPU's memory had an error that ECC could not correct.",
        "Report the node to the site, and keep away from it with sbatch's --exclude.",
    ),
    GpuFault(
        "out_of_memory",
        r"HSA_STATUS_ERROR_OUT_OF_RESOURCES",
        "The GPU ran out of memory outside torch's allocator, whose cache may have left RCCL none.",
        _LESS_MEMORY,
    ),
    GpuFault(
        "software",
        r"Memory access fault by GPU",
        "This is usually a software fault: a kernel used memory that it may not.",
        f"{_FIND_KERNEL} Suspect the GPU if it happens on one node only.",
    ),
    GpuFault(
        "software",
        r"Memory critical error by agent",
        "This is a software fault: memory was freed while the GPU still used it.",
        "Check own kernels and extensions, and tensors that several streams share.",
    ),
    GpuFault(
        "software",
        r"HSA_STATUS_ERROR_(MEMORY_APERTURE_VIOLATION|ILLEGAL_INSTRUCTION|EXCEPTION|MEMORY_FAULT)"
        rf"|{RUNTIME_ERROR}: an illegal memory access",
        "This is usually a software fault: a kernel crashed, as on an index out of range.",
        _FIND_KERNEL,
    ),
    GpuFault(
        "hardware",
        r"HW Exception by GPU",
        "A GPU hung and was reset, by its hardware or by a kernel of any process on this node.",
        "Look for `amdgpu` in the node's kernel log. If it recurs there, report the node.",
    ),
    GpuFault(
        "out_of_memory",
        r"OutOfMemoryError|(HIP|CUDA) (error: )?out of memory|(hip|cuda)ErrorOutOfMemory"
        r"|_STATUS_ALLOC_FAILED|miopenStatusAllocFailed|Triton Error.{0,60}out of memory",
        "The GPU ran out of memory.",
        _LESS_MEMORY,
    ),
    GpuFault(
        "out_of_memory",
        r"Failed to CUDA (calloc|malloc)|(Cuda|HIP) failure.{0,20}out of memory",
        "RCCL could not allocate its buffers, because the GPU is out of memory.",
        _LESS_MEMORY,
    ),
    GpuFault(
        "setting",
        r"HSA_NO_SCRATCH_RECLAIM=1 must be set",
        "RCCL refuses to start, because the GPU's firmware is old or its version cannot be read.",
        "Run with env.HSA_NO_SCRATCH_RECLAIM=1, which costs some GPU memory.",
    ),
    GpuFault(
        "gfx_target",
        rf"{RUNTIME_ERROR}: (no kernel image is available|invalid device function)"
        r"|hipErrorNoBinaryForGpu",
        "This build of torch, or of an extension, has no code for the GPU's gfx target.",
        "Install one that has. `monarch-slurm doctor` compares torch's targets with the GPUs.",
    ),
    GpuFault(
        "mask",
        r"Duplicate GPU detected",
        "Two ranks use the same GPU, by a wrong device mask or for want of `set_device`.",
        "Call torch.cuda.set_device(local_rank), and start no more workers than there are GPUs.",
    ),
    GpuFault(
        "mask",
        rf"HIP_VISIBLE_DEVICES contains more devices than|{RUNTIME_ERROR}: invalid device ordinal"
        r"|No (HIP|CUDA) GPUs are available",
        "A device mask hides GPUs that the worker needs.",
        "Keep Slurm's ROCR_VISIBLE_DEVICES, and unset HIP_VISIBLE_DEVICES and "
        "CUDA_VISIBLE_DEVICES: they index into what it leaves.",
    ),
    GpuFault(
        "software",
        rf"{RUNTIME_ERROR}|HSA_STATUS_ERROR_",
        "The GPU runtime reported an error, which may come from an earlier kernel.",
        f"{_FIND_KERNEL} Suspect the GPU if it happens on one node only.",
    ),
    GpuFault(
        "victim",
        r"Watchdog caught collective operation timeout|due to collective timeout or exception",
        "This rank is probably a victim: it waited in a collective for one that was late or dead.",
        _FIND_CULPRIT,
    ),
    GpuFault(
        "victim",
        r"ncclRemoteError|remote process exited or there was a network error"
        r"|Connection closed by remote peer|NCCL communicator was aborted",
        "This rank is probably a victim: RCCL lost its connection to another rank, because that "
        "rank ended or the network failed.",
        _FIND_CULPRIT,
    ),
)


def match_gpu_fault(text: str) -> GpuFault | None:
    """Returns the likeliest cause that a traceback, or the end of a dead worker's log, shows."""
    return next((fault for fault in _FAULTS if re.search(fault.pattern, text)), None)
