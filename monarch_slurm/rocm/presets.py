"""Presets of RCCL and ROCm variables, by GPU family, fabric and site. No preset is always safe."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe

_AMD_TUNING = "ROCm/ROCm, docs/how-to/rocm-for-ai/inference-optimization/workload.rst"
_AMD_TRAINING = "ROCm/ROCm, docs/how-to/rocm-for-ai/training"
_HPE = "HewlettPackard/shs-ccl-docs, rccl/rccl_tuning_guide.md"
_OLCF = "olcf/olcf-user-docs, software/analytics/pytorch_frontier.rst"
_LUMI = "Lumi-supercomputer/lumi-userguide, docs/software/packages/pytorch.md"
_LUMI_AI = "Lumi-supercomputer/LUMI-AI-Guide#118"
_NCCL = "NCCL's user guide, Environment Variables"


@dataclass(frozen=True)
class Variable:
    """An environment variable that a preset sets, and the document that recommends it."""

    name: str
    text: str
    source: str
    network_option: str | None = None
    """The variable is safe only with this word in Slurm's `--network`."""


@dataclass(frozen=True)
class Preset:
    """The variables for one GPU family, fabric or site."""

    kind: str
    """A recipe takes at most one preset of each kind. A site's values win over a fabric's."""
    values: tuple[Variable, ...]
    fabric: str | None = None


_FORCED_RDMA = Variable("NCCL_NET", "IB", _NCCL)  # fail, rather than fall back to TCP
_SLINGSHOT_CARDS = "hsn0,hsn1,hsn2,hsn3"
# NCCL_NET_GDR_LEVEL=PHB, which HPE advises too, hangs jobs in LUMI's ROCm 7.0 container.
_SLINGSHOT = (
    Variable("NCCL_SOCKET_IFNAME", "hsn", _HPE + ", as a prefix for any number of cards"),
    Variable("NCCL_CROSS_NIC", "1", _HPE),
    Variable("HSA_FORCE_FINE_GRAIN_PCIE", "1", _HPE),
    Variable("FI_MR_CACHE_MONITOR", "userfaultfd", _HPE),
    Variable("FI_CXI_DISABLE_HOST_REGISTER", "1", _HPE),
    Variable("FI_CXI_DEFAULT_CQ_SIZE", "131072", _HPE),
    Variable("FI_CXI_DEFAULT_TX_SIZE", "2048", _HPE),
    Variable("FI_CXI_RX_MATCH_MODE", "hybrid", _HPE),
    Variable("FI_CXI_RDZV_PROTO", "alt_read", _HPE, "disable_rdzv_get"),
    Variable("FI_CXI_RDZV_EAGER_SIZE", "0", _HPE, "disable_rdzv_get"),
    Variable("FI_CXI_RDZV_GET_MIN", "0", _HPE, "disable_rdzv_get"),
)

PRESETS = {
    "mi250x": Preset("GPU", (Variable("HSA_NO_SCRATCH_RECLAIM", "1", "ROCm/rocm-systems#8657"),)),
    "mi300x": Preset(
        "GPU",
        (
            Variable("GPU_MAX_HW_QUEUES", "2", _AMD_TUNING),
            Variable("TORCH_NCCL_HIGH_PRIORITY", "1", _AMD_TUNING),
            # Without it RCCL refuses to start if the GPU's firmware is old or cannot be read.
            Variable("HSA_NO_SCRATCH_RECLAIM", "1", "ROCm/rccl#1867"),
        ),
    ),
    "infiniband": Preset("fabric", (_FORCED_RDMA,), "infiniband"),
    "roce": Preset(
        "fabric", (_FORCED_RDMA, Variable("NCCL_IB_GID_INDEX", "3", _AMD_TRAINING)), "roce"
    ),
    "slingshot": Preset("fabric", _SLINGSHOT, "slingshot"),
    "lumi": Preset(
        "site",
        (
            Variable("NCCL_SOCKET_IFNAME", _SLINGSHOT_CARDS, _LUMI),
            # libfabric's default monitor, memhooks, can deadlock with RCCL.
            Variable("FI_MR_CACHE_MONITOR", "userfaultfd", _LUMI_AI),
        ),
        "slingshot",
    ),
    "frontier": Preset(
        "site",
        (
            *_SLINGSHOT,
            Variable("NCCL_SOCKET_IFNAME", _SLINGSHOT_CARDS, _OLCF),
            Variable("NCCL_NET_GDR_LEVEL", "PHB", _OLCF),
            Variable("NCCL_NET", "OFI", _OLCF),
            Variable("FI_MR_CACHE_MONITOR", "kdreg2", _OLCF),
            Variable("FI_CXI_RDZV_THRESHOLD", "0", _OLCF, "disable_rdzv_get"),
        ),
        "slingshot",
    ),
}


def check_presets(recipe: Recipe) -> None:
    """Raises InputError for a name that is unknown, or two that contradict each other."""
    names = preset_names(recipe.cluster.presets)
    for position, name in enumerate(names):
        if name not in PRESETS:
            close = difflib.get_close_matches(name, PRESETS, n=1)
            hint = f" Did you mean {close[0]}?" if close else ""
            raise InputError(f"cluster.presets: {name!r} is not one of {', '.join(PRESETS)}.{hint}")
        for other in names[:position]:
            one, two = PRESETS[other], PRESETS[name]
            if presets_conflict(one, two):
                what = one.kind if one.kind == two.kind else "fabric"
                raise InputError(
                    f"cluster.presets: {other} and {name} are for different {what}s. Keep one."
                )


def preset_variables(recipe: Recipe, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the presets add to the environment of a job's node."""
    chosen = _choose(recipe, inherited, int(inherited.get("SLURM_JOB_NUM_NODES", 1)))
    return {value.name: value.text for _, value, withheld in chosen if not withheld}


def describe(recipe: Recipe, nodes: int | None = None) -> list[str]:
    """Returns a line for each variable, with its source or the reason that it is left out.

    `nodes` is the size of the job, which by default is taken from the recipe.
    """
    chosen = _choose(recipe, os.environ, nodes or recipe.cluster.all_nodes)
    return [
        f"preset {preset}: {value.name}={value.text} "
        + (f"is left out, as {withheld}" if withheld else f"({value.source})")
        for preset, value, withheld in chosen
    ]


def preset_names(given: Iterable[str]) -> list[str]:
    """Splits `cluster.presets` into lower-case names, without repeats."""
    return list(dict.fromkeys(" ".join(given).lower().replace(",", " ").split()))


def presets_conflict(one: Preset, two: Preset) -> bool:
    """Whether two presets are of one kind, or for different fabrics."""
    return one.kind == two.kind or len({one.fabric, two.fabric} - {None}) > 1


def _choose(
    recipe: Recipe, inherited: Mapping[str, str], nodes: int
) -> list[tuple[str, Variable, str | None]]:
    """Returns each variable with its preset, and the reason if the workers do not get it."""
    check_presets(recipe)
    chosen = {}
    names = preset_names(recipe.cluster.presets)
    for name in sorted(names, key=lambda name: PRESETS[name].kind == "site"):
        for value in PRESETS[name].values:
            reason = _overruled(value, recipe, inherited)
            if PRESETS[name].fabric and nodes == 1:  # a lone node may lack access to the fabric
                reason = reason or "the job has one node"
            chosen[value.name] = name, value, reason
    return list(chosen.values())


def _overruled(value: Variable, recipe: Recipe, inherited: Mapping[str, str]) -> str | None:
    if value.name in recipe.env:
        return f"env.{value.name} {'unsets' if recipe.env[value.name] is None else 'sets'} it"
    if value.name in inherited:
        return f"your environment has {value.name}={inherited[value.name]}"
    if value.name == "NCCL_SOCKET_IFNAME" and recipe.cluster.interface:
        return "cluster.interface is set"
    slurm = recipe.slurm
    asked = [*slurm.srun_args, *map(str, slurm.extra.values()), inherited.get("SLURM_NETWORK", "")]
    if value.network_option and value.network_option not in " ".join(asked):
        return f"slurm.srun_args has no --network={value.network_option}"
    return None
