"""Keeps the GPU masks that Slurm sets from hiding devices twice."""

from collections.abc import Mapping

_LATER_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def without_double_masks(environment: Mapping[str, str], *, rocm: bool) -> dict[str, str]:
    """Drop the copies of ROCR_VISIBLE_DEVICES.

    ROCr renumbers the devices that it lets through, and HIP's mask indexes into that result, so
    `2,3` in both leaves none. A mask that differs is the user's own choice, and stays. So do all
    masks on other builds of torch, which do not read the ROCr one.
    """
    granted = environment.get("ROCR_VISIBLE_DEVICES")
    return {
        name: value
        for name, value in environment.items()
        if not (rocm and name in _LATER_MASKS and value == granted)
    }
