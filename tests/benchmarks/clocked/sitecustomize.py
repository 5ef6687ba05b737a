"""Has our workers note each step's end, and its halves of a batch, in the file STEPS."""

import os
import time

from monarch_slurm.fault_points import FaultPoint, plant


def note_step(engine, step, metrics):
    with open(os.environ["STEPS"], "a") as log:
        print(os.getpid(), time.time(), 2 // len(engine.comm.working), file=log)


plant(FaultPoint.STEP_END, note_step)
