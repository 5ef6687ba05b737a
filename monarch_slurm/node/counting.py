"""How many GPUs a process can really use."""

import torch


def usable_gpu_count() -> int:
    """Starts the GPU runtime, so the caller must not fork afterwards.

    Before that, torch counts by amdsmi and its own reading of the masks, which ignores
    CUDA_VISIBLE_DEVICES beside ROCR_VISIBLE_DEVICES.
    """
    if not torch.cuda.is_available():
        return 0
    torch.cuda.init()
    return torch.cuda.device_count()
