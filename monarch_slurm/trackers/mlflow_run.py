"""A run in MLflow. The server chooses its id, so it is found again by a tag."""

import os
import re
from collections.abc import Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.trackers.config import as_text
from monarch_slurm.trackers.identity import Identity
from monarch_slurm.trackers.rows import RECOVERY_COUNT, Row, Sent

_ID_TAG = "monarch_slurm_id"
_STATE_TAG = "monarch_slurm_state"
_ENDINGS = {"completed": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "cancelled": "KILLED"}
_MAX_NAME_LENGTH, _MAX_VALUE_LENGTH = 250, 5000


class MlflowRun:
    """Opens the run that has the identity's id, and creates it and its experiment if need be."""

    def __init__(self, recipe: Recipe, identity: Identity, config: dict[str, Any]) -> None:
        assert recipe.logging.mlflow
        self._client = MlflowClient()
        experiment = self._experiment_id(recipe.logging.mlflow)
        found = self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{identity.id}'")
        name, tags = identity.display_name(recipe), {_ID_TAG: identity.id}
        run = found[0] if found else self._client.create_run(experiment, tags=tags, run_name=name)
        self._id = run.info.run_id
        uri = os.environ["MLFLOW_TRACKING_URI"].rstrip("/")
        page = f"{uri}/#/experiments/{experiment}/runs/{self._id}"
        self.address = page if uri.startswith("http") else f"run {self._id} in {uri}"
        self._last_steps = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        # A sender that was killed may have sent only a part of its last step.
        last_whole = max(self._last_steps.values(), default=0) - 1
        self.sent = Sent(last_whole, run.data.metrics.get(RECOVERY_COUNT, 0))
        self._log_config(run, config)
        self._show("running", "RUNNING")

    def log(self, rows: Sequence[Row]) -> None:
        metrics = [
            Metric(name, value, round(row.time * 1000), row.step)
            for row in rows
            for tag, value in row.scalars.items()
            if row.step > self._last_steps.get(name := _legal_name(tag), -1)
        ]
        if metrics:
            self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, state: str) -> None:
        if state in _ENDINGS:
            self._client.set_tag(self._id, _STATE_TAG, state, synchronous=True)
            self._client.set_terminated(self._id, _ENDINGS[state])
        else:
            self._show(state, "SCHEDULED" if state in ("pending", "requeued") else "RUNNING")

    def _show(self, state: str, status: str) -> None:
        self._client.set_tag(self._id, _STATE_TAG, state, synchronous=True)
        self._client.update_run(self._id, status=status)

    def _experiment_id(self, name: str) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # another member of a sweep may have been quicker
            if experiment := self._client.get_experiment_by_name(name):
                return str(experiment.experiment_id)
            raise

    def _log_config(self, run: Run, config: dict[str, Any]) -> None:
        """MLflow's parameters cannot change, so a value that a resume has changed becomes a tag."""
        params, tags = [], []
        for key, value in config.items():
            name, text = _legal_name(key), as_text(value)[:_MAX_VALUE_LENGTH]
            if name not in run.data.params:
                params.append(Param(name, text))
            elif text != run.data.tags.get(f"latest.{name}", run.data.params[name]):
                tags.append(RunTag(f"latest.{name}", text))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)


def _legal_name(name: str) -> str:
    """Replace what MLflow refuses in a name, such as the `@` of `recall@5`, by underscores."""
    parts = re.sub(r"[^/\w.\- :]", "_", name[:_MAX_NAME_LENGTH]).split("/")
    return "/".join(re.sub(r"^\.|[. ]$|^$", "_", part) for part in parts)
