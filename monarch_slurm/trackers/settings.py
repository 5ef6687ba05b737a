"""Which trackers a recipe asks for, the variables that configure them, and the launch's checks."""

import importlib.metadata
import importlib.util
import os
import re
import shlex
from collections.abc import Iterator, Mapping

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe

TITLES = {"wandb": "W&B", "mlflow": "MLflow"}
"""Each tracker's name in messages. The key names its recipe key, its package and our extra."""

_OLDEST_WANDB = (0, 32)  # as in pyproject.toml; older releases lack settings that we use
_OFFLINE_MODES = ("offline", "dryrun")
_WANDB_MODES = ("online", "run", "disabled", *_OFFLINE_MODES)
# The rest of the recipe's `env` is for the workers, which may be in a container.
_TRACKER_VARIABLE = re.compile(
    r"(WANDB|MLFLOW|DATABRICKS|SSL_CERT)_\w+|NETRC|REQUESTS_CA_BUNDLE|(?i:(https?|all|no)_proxy)"
)
_DATABASE_URI = re.compile(r"(sqlite|postgresql|mysql|mssql)[:+]")


def chosen_trackers(recipe: Recipe) -> list[str]:
    """The trackers that the recipe's `logging` section turns on."""
    return [tracker for tracker in TITLES if getattr(recipe.logging, tracker)]


def tracker_environment(recipe: Recipe, inherited: Mapping[str, str]) -> dict[str, str]:
    """The inherited variables, changed by the entries of `env` that concern the trackers."""
    own = {name: text for name, text in recipe.env.items() if _TRACKER_VARIABLE.fullmatch(name)}
    return {name: text for name, text in {**inherited, **own}.items() if text is not None}


def offline_note(recipe: Recipe) -> str:
    """The message that tells how the curves of an offline run reach W&B."""
    return f"W&B is offline, so the job sends nothing there. {sync_advice(recipe)}"


def sync_advice(recipe: Recipe) -> str:
    """The sentence that tells how to send what a job has not sent."""
    return f"To send the curves later: monarch-slurm sync {shlex.quote(str(recipe.run.dir))}"


def is_offline(tracker: str, environment: Mapping[str, str]) -> bool:
    """True if the user has told this tracker not to use the network during the job."""
    return tracker == "wandb" and environment.get("WANDB_MODE") in _OFFLINE_MODES


def is_disabled(tracker: str, environment: Mapping[str, str]) -> bool:
    """True if the user has turned this tracker off with its own variable."""
    return tracker == "wandb" and environment.get("WANDB_MODE") == "disabled"


def check_trackers(recipe: Recipe) -> Iterator[str]:
    """Raise InputError if the job is sure to be unable to log, and yield notes for the user."""
    environment, slurm = tracker_environment(recipe, os.environ), recipe.slurm
    if recipe.logging.wandb and any("WANDB_MODE=" in line for line in slurm.node_setup):
        raise InputError(
            "slurm.node_setup sets WANDB_MODE, which logging.wandb would not see there. "
            "Set it as env.WANDB_MODE."
        )
    for tracker in chosen_trackers(recipe):
        if is_offline(tracker, environment):
            yield offline_note(recipe)
        elif not is_disabled(tracker, environment):
            if not slurm.python:
                require_package(tracker)
            if not any(f"{tracker.upper()}_" in line for line in slurm.setup):
                check_variables(tracker, environment, may_grow=bool(slurm.setup))


def require_package(tracker: str) -> None:
    """Raise InputError if this Python lacks the tracker's package, which is not imported."""
    if not _is_installed(tracker) or (tracker == "wandb" and _wandb_release() < _OLDEST_WANDB):
        raise InputError(
            f"logging.{tracker} needs a recent release of the package {tracker}. Install it with "
            f"`pip install 'monarch-slurm[{tracker}]'`, or set logging.{tracker}=null."
        )


def check_variables(
    tracker: str, environment: Mapping[str, str], *, may_grow: bool = False
) -> None:
    """Raise InputError for a bad variable. With `may_grow`, the job may set a missing one."""
    if tracker == "wandb":
        if (mode := environment.get("WANDB_MODE", "online")) not in _WANDB_MODES:
            raise InputError(f"WANDB_MODE is {mode!r}. Choose one of: online, offline, disabled.")
        return
    uri = environment.get("MLFLOW_TRACKING_URI", "")
    if not uri and not may_grow:
        raise InputError(
            "logging.mlflow needs the address of a tracking server. Export MLFLOW_TRACKING_URI, "
            "or set env.MLFLOW_TRACKING_URI in the recipe."
        )
    if _DATABASE_URI.match(uri) and not _is_installed("sqlalchemy"):
        raise InputError(
            "MLFLOW_TRACKING_URI names a database, which mlflow-skinny cannot open. Install the "
            "whole package with `pip install mlflow`, or name a tracking server."
        )


def _wandb_release() -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", importlib.metadata.version("wandb"))[:2]))


def _is_installed(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)  # a folder of logs named `wandb` has a spec too
