"""The environment that a node's workers start with."""

from collections.abc import Mapping

from monarch_slurm.frozen_code.hooks import without_frozen_code
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.presets import preset_variables
from monarch_slurm.rocm.visibility import worker_variables
from monarch_slurm.slurm.between import PROXY_VARIABLE
from monarch_slurm.slurm.entry import worker_python_path

_SURVIVE_PEERS = {
    # After an RCCL error, torch's watchdog thread would end the process.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # Whatever that says, its monitor thread would end it 8 minutes later, in mid-training.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
}
_FLIGHT_RECORDER = {
    # Each key has a variable's name and its older one. torch 2.10 records nothing of gloo unasked.
    ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"): "2000",
    # One more GPU event for each collective. Only that tells a stuck GPU from those waiting for it.
    ("TORCH_NCCL_ENABLE_TIMING", "NCCL_ENABLE_TIMING"): "1",
}


def worker_environment(
    inherited: Mapping[str, str], recipe: Recipe, interface: str, *, rocm: bool
) -> Mapping[str, str]:
    inherited = without_frozen_code(inherited)  # of another run, whose script started this one
    # Left alone, gloo offers whatever the hostname resolves to, loopback included.
    defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    for (name, older_name), value in _FLIGHT_RECORDER.items():
        if older_name not in inherited and older_name not in recipe.env:
            defaults[name] = value
    if recipe.has_separate_replicas:
        defaults |= _SURVIVE_PEERS
    defaults |= preset_variables(recipe, inherited)
    merged = worker_variables({**defaults, **inherited}, recipe.env, rocm=rocm)
    if PROXY_VARIABLE in inherited and "PYTHONPATH" in recipe.env:  # the image may lack our package
        merged["PYTHONPATH"] = worker_python_path(
            inherited.get("PYTHONPATH", ""), recipe.env["PYTHONPATH"]
        )
    return merged
