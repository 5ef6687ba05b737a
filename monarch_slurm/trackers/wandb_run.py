"""A run in Weights & Biases. Its `_step` is the training step."""

import io
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

import wandb

from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.trackers.identity import Identity
from monarch_slurm.trackers.rows import RECOVERY_COUNT, Row, Sent

# W&B shows 0 as finished, 255 as killed, and any other code as failed.
_EXIT_CODES = {"completed": 0, "stopped": 0, "cancelled": 255, "failed": 1}
_TIMEOUT_SECONDS = 20


def configured_mode() -> str:
    """W&B's mode, which `wandb offline` and `wandb disabled` set in a file."""
    return wandb.setup().settings.mode


class _FatalErrorWatch(io.TextIOBase):
    """Stands in for stderr. If the last upload is refused, `finish` only prints a warning there."""

    def __init__(self, seen: threading.Event) -> None:
        self._seen = seen

    def write(self, text: str) -> int:
        if "Fatal error while uploading" in text:
            self._seen.set()
        return len(text)


class WandbRun:
    """Opens or resumes the run that has the identity's id."""

    def __init__(
        self, recipe: Recipe, identity: Identity, config: dict[str, Any], scratch: str
    ) -> None:
        assert recipe.logging.wandb
        entity, _, project = recipe.logging.wandb.rpartition("/")
        self._has_given_up = threading.Event()
        sys.stderr = _FatalErrorWatch(self._has_given_up)
        settings = wandb.Settings(
            # By default W&B would describe this process, its machine and the user's repository.
            console="off",
            save_code=False,
            disable_code=True,
            disable_git=True,
            host="",
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
            sagemaker_disable=True,
            stop_on_fatal_error=True,
            stop_fn=self._has_given_up.set,
        )
        if "WANDB_INIT_TIMEOUT" not in os.environ:
            settings.init_timeout = _TIMEOUT_SECONDS
        wandb.setup()  # reads `wandb/settings` in the user's working directory
        os.chdir(scratch)  # `init` would upload that directory's config-defaults.yaml
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=identity.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or identity.display_name(recipe),
            dir=scratch,
            config=config,
            settings=settings,
        )
        self.address = self._run.url or project
        summary = dict(self._run.summary)  # `run.step` is 0 until the first `log`, even on a resume
        self.sent = Sent(summary.get("_step", -1), summary.get(RECOVERY_COUNT, 0))
        self._run.summary["state"] = "running"

    def log(self, rows: Sequence[Row]) -> None:
        self._require_uploading()
        for row in rows:
            self._run.log({**row.scalars, "_timestamp": row.time}, step=row.step, commit=True)

    def close(self, state: str) -> None:
        """Wait for the upload. A run that has not ended is shown as preempted."""
        self._run.summary["state"] = state
        if state not in _EXIT_CODES:
            self._run.mark_preempting()
        self._run.finish(exit_code=_EXIT_CODES.get(state, 1))
        self._require_uploading()

    def _require_uploading(self) -> None:
        if self._has_given_up.is_set():
            raise MonarchSlurmError("the server has refused the data, or has stopped the run")
