"""The environment that a node's workers start with."""

from collections.abc import Mapping

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.visibility import without_double_masks


def worker_environment(
    inherited: Mapping[str, str], recipe: Recipe, interface: str, *, rocm: bool
) -> Mapping[str, str]:
    # Left alone, gloo offers whatever the hostname resolves to, loopback included.
    defaults = {"GLOO_SOCKET_IFNAME": interface}
    if recipe.cluster.interface or interface == "lo":
        defaults["NCCL_SOCKET_IFNAME"] = interface
    if recipe.has_replicas_apart:  # torch would end a healthy worker whose peer has died
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    merged = defaults | without_double_masks(inherited, rocm=rocm) | recipe.env
    return {name: value for name, value in merged.items() if value is not None}
