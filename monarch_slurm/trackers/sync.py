"""`sync`: sends what a run's jobs have not sent, from a machine that reaches the trackers."""

import contextlib
import os
import time

from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.run.reconcile import CachedSlurmQuery, reconcile
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.trackers import settings
from monarch_slurm.trackers.sender import Sender

_POLL_SECONDS = 0.1
_RECONCILE_SECONDS = 5


def sync(rundir: RunDir, *, follow: bool) -> None:
    """Send the run to each of its trackers. With `follow`, go on until the run has ended."""
    recipe = StoredRecipe.read(rundir).recipe
    if not (trackers := settings.chosen_trackers(recipe)):
        raise InputError(
            f"{rundir} has neither logging.wandb nor logging.mlflow. Resume it with one of them, "
            "which also sends the earlier steps."
        )
    environment = settings.tracker_environment(recipe, os.environ)
    if settings.is_disabled("wandb", environment) and "wandb" in trackers:
        print("W&B is left out, because WANDB_MODE is disabled.")
        trackers.remove("wandb")
    environment["WANDB_MODE"] = "online"  # offline mode is for the job, and not for this command
    for tracker in trackers:
        settings.require_package(tracker)
        settings.check_variables(tracker, environment)
    ask_slurm, errors = CachedSlurmQuery(), []
    reconcile(rundir, ask_slurm=ask_slurm)  # records the ending of a job that has vanished
    reconciled_at = time.monotonic()
    with contextlib.ExitStack() as stack:
        senders = {}
        for tracker in trackers:
            sender = Sender(tracker, rundir, environment)
            senders[settings.TITLES[tracker]] = stack.enter_context(contextlib.closing(sender))
            if not follow:
                sender.ask_to_end()
        announced = set()
        while senders:
            time.sleep(_POLL_SECONDS)
            for title, sender in list(senders.items()):
                status = sender.poll()
                if sender.address and title not in announced:
                    announced.add(title)
                    print(f"Sending to {title}: {sender.address}", flush=True)
                if status is not None:
                    del senders[title]
                if status:
                    errors.append(f"Cannot send to {title}: {sender.error}.")
                elif status == 0:
                    print(f"{title} is up to date.", flush=True)
            if time.monotonic() > reconciled_at + _RECONCILE_SECONDS:
                reconcile(rundir, ask_slurm=ask_slurm)
                reconciled_at = time.monotonic()
    if errors:
        raise MonarchSlurmError(" ".join(errors))
