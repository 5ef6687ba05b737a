"""What the controller asks of each agent about its node. These functions run in the agent."""

import re
from dataclasses import asdict
from functools import cache
from typing import Any, TypeAlias

from monarch_slurm.actor import runtime
from monarch_slurm.node.checkup import quick_check
from monarch_slurm.node.seats import seats_given
from monarch_slurm.node.sensors import NodeReading, read_sensors
from monarch_slurm.node.versions import read_versions
from monarch_slurm.recipe.schema import Recipe

NodeDescription: TypeAlias = dict[str, Any]

_TUNING = re.compile(
    r"([NR]CCL|GLOO|HSA|HIP|ROCR|ROCM|CUDA|GPU|FI|UCX|OMP|MKL|MIOPEN|TRITON|(PY)?TORCH\w*)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY$")

_recipe: Recipe


def begin(recipe: Recipe) -> None:
    """So that the recipe need not come with every request."""
    global _recipe
    _recipe = recipe


@cache  # or a new controller would wait for it again
def check() -> str | None:
    return quick_check(_recipe, _worker_environment()) if _recipe.cluster.quick_check else None


def sensors() -> NodeReading | None:
    return read_sensors(_recipe)


def describe() -> NodeDescription:
    """The versions, seats and tuning variables of this node's workers."""
    return {
        "versions": read_versions(_recipe),
        "seats": [*map(asdict, seats_given())],
        "environment": {
            name: value
            for name, value in sorted(_worker_environment().items())
            if _TUNING.fullmatch(name) and not _SECRET.search(name)
        },
    }


def _worker_environment() -> dict[str, str]:
    relay = runtime.current_runtime().relay
    assert relay and relay.settings.environment is not None
    return dict(relay.settings.environment)
