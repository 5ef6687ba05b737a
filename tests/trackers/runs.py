"""Runs that train nothing: the tests write their journals and their event files."""

import contextlib

from monarch_slurm.run import liveness
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import Progress, events
from monarch_slurm.rundir.tfevents import EventWriter
from tests.support.launches import check, commit


class FakeRun:
    """A launch whose job has started. The loss of a step is the step plus `offset`."""

    def __init__(self, *overrides, name="run", resumed=0):
        launch = check(name, *overrides)
        self.rundir, self.recipe = launch.rundir, launch.stored.recipe
        self.journal = launch.claim()
        self.journal.append(events.JobStarted(nodes=1, **liveness.this_process()))
        self.step = resumed

    @contextlib.contextmanager
    def generation(self, resumed=None):
        self.step = self.step if resumed is None else resumed
        self.journal.append(events.Restarted())
        number = RunState.read(self.rundir).generations
        with contextlib.closing(EventWriter(self.rundir.tensorboard, number, self.step)) as file:
            yield file

    def train(self, last, *, resumed=None, offset=0, save=(), **others):
        with self.generation(resumed) as file:
            for step in range(self.step + 1, last + 1):
                file.add(step, {"train/loss": step + offset, **others})
                if step in save:
                    self.journal.append(commit(self.rundir, step))
        self.step = last
        self.rundir.write_progress(Progress(step=last))
        return self

    def end(self, state="completed"):
        self.journal.append(events.Finished(state=state))
        return self


def curve(first, last, offset=0):
    return [(step, step + offset) for step in range(first, last + 1)]
