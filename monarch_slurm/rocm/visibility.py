"""The device masks, such as ROCR_VISIBLE_DEVICES: which GPUs they leave, and which to drop."""

import re
from collections.abc import Mapping, Sequence

from monarch_slurm.rocm.topology import Device, Machine

_LATER_MASKS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def without_double_masks(environment: Mapping[str, str], *, rocm: bool) -> dict[str, str]:
    """Drops the masks that only repeat ROCR_VISIBLE_DEVICES, as those that Slurm sets do.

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


def worker_variables(
    inherited: Mapping[str, str], settings: Mapping[str, str | None], *, rocm: bool = True
) -> dict[str, str]:
    """Lays a recipe's `env` over the inherited variables. None there unsets a variable."""
    merged = {**without_double_masks(inherited, rocm=rocm), **settings}
    return {name: value for name, value in merged.items() if value is not None}


def granted_indices(machine: Machine, environment: Mapping[str, str]) -> list[int]:
    """Returns the indices in `machine.gpus` of the GPUs that a worker sees, in torch's order."""
    return masked(machine, without_double_masks(environment, rocm=True))


def masked(machine: Machine, masks: Mapping[str, str]) -> list[int]:
    """Returns the indices in `machine.gpus` that the masks leave, without dropping any mask."""
    left = list(range(len(machine.gpus)))
    rocr = masks.get("ROCR_VISIBLE_DEVICES")
    hip = masks.get("HIP_VISIBLE_DEVICES", masks.get("CUDA_VISIBLE_DEVICES"))
    for mask, is_rocr in ((rocr, True), (hip, False)):
        if mask is not None:
            chosen = _select(mask, [machine.gpus[index] for index in left], is_rocr=is_rocr)
            left = [left[index] for index in chosen]
    return left


def _select(mask: str, devices: Sequence[Device], *, is_rocr: bool) -> list[int]:
    """Applies a mask. ROCr and HIP stop at an invalid or ambiguous token; ROCr also at a repeat."""
    chosen: list[int] = []
    for token in mask.split(","):
        index = _find(token.strip().upper() if is_rocr else token, devices, is_rocr=is_rocr)
        if index is None or (is_rocr and index in chosen):
            break
        if index not in chosen:
            chosen.append(index)
    return chosen


def _find(token: str, devices: Sequence[Device], *, is_rocr: bool) -> int | None:
    if re.fullmatch(r"GPU-[0-9a-fA-F]{1,16}", token):
        uuids = [(device.uuid or "").upper() for device in devices]
        matches = [index for index, uuid in enumerate(uuids) if uuid.startswith(token.upper())]
        return matches[0] if len(matches) == 1 else None
    is_index = re.fullmatch(r"[0-9]{1,9}" if is_rocr else r"0|[1-9][0-9]{0,8}", token)
    return int(token) if is_index and int(token) < len(devices) else None
