"""Finds the processes that wait, with their imports done, to replace a script's workers."""

import contextlib

import psutil

from monarch_slurm.worker.preload.standbys import READY
from tests.support.runs import wait_until


def ready_standbys(experiment):
    found = []
    for process in experiment.processes():
        with contextlib.suppress(psutil.Error):
            if process.name() == READY:
                found.append(process)
    return found


def wait_for_standbys(experiment, count):
    wait_until(lambda: len(ready_standbys(experiment)) >= count, pause=0.5)
    return ready_standbys(experiment)
