"""Has our workers note the end of each step in the file STEPS, as the peer's do."""

import os
import time

from monarch_slurm.train.learner import Learner

real_step = Learner.step


def step(*args):
    figures = real_step(*args)
    with open(os.environ["STEPS"], "a") as log:
        print(os.getpid(), time.time(), file=log)
    return figures


Learner.step = step
