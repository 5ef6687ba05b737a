"""Has our workers note each step's end, and its halves of a batch, in the file STEPS."""

import os
import time

from monarch_slurm.train.learner import Learner

real_step = Learner.step


def step(self, *args):
    shares = len(self.team.working)
    figures = real_step(self, *args)
    with open(os.environ["STEPS"], "a") as log:
        print(os.getpid(), time.time(), 2 // shares, file=log)
    return figures


Learner.step = step
