"""Shows a run as it goes: its events, and a progress bar."""

import contextlib
import sys
import time
from typing import Any

from tqdm import tqdm

from monarch_slurm import events
from monarch_slurm.report.digest import Digest
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import GrowingLog
from monarch_slurm.report.wording import narrate, progress_bar
from monarch_slurm.rundir import RunDir

_PLAIN_BAR_SECONDS = 5


class Follower:
    """Prints the events from `first_epoch` on. Without a terminal, the bar is plain lines."""

    def __init__(self, rundir: RunDir, first_epoch: int) -> None:
        self._rundir = rundir
        self._digest = Digest()
        self._untold = [
            event for epoch, event in self._digest.advance(rundir) if epoch >= first_epoch
        ]
        self._bar: tqdm[Any] | None = None
        self._output = GrowingLog(rundir.output_log)
        self._shown: object = None
        self._shown_at = 0.0
        self._began = time.monotonic()

    def update(self) -> History:
        """The history has no entries in its record, and the next update changes it."""
        with contextlib.suppress(OSError):  # the file system may be away for a moment
            self._untold += [event for _, event in self._digest.advance(self._rundir)]
        with contextlib.suppress(OSError):  # a lost terminal must not end the run
            self._print()
        return self._digest.history

    def _print(self) -> None:
        history = self._digest.history
        if history.state == "completed":
            self._show_progress()
        if history.state != "running" and self._bar is not None:
            self._bar.close()
            self._bar = None
        untold, self._untold = self._untold, []
        for event in untold:
            if isinstance(event, events.Finished | events.Restarted | events.Requeued):
                self._show_output()
            if line := narrate(event):
                tqdm.write(line, sys.stdout)
                sys.stdout.flush()
        self._show_output()
        if history.state == "running":
            self._show_progress()

    def _show_output(self) -> None:
        """Of the user's own code. The built-in trainer says nothing that the bar does not."""
        launch = self._digest.history.launch
        if launch and not launch.steps and (text := self._output.new_lines()):
            tqdm.write(text, sys.stdout, end="")
            sys.stdout.flush()

    def _show_progress(self) -> None:
        progress = self._rundir.read_progress()
        steps = self._digest.history.steps
        shown = (progress.step, progress.validation_loss)
        if not (steps and progress.step) or shown == self._shown:
            return
        losses = {"loss": progress.loss, "validation": progress.validation_loss}
        note = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items() if loss is not None)
        now = time.monotonic()
        if sys.stdout.isatty():
            if self._bar is None:
                self._bar = tqdm(
                    total=steps,
                    initial=progress.step,
                    unit="step",
                    file=sys.stdout,
                    dynamic_ncols=True,
                )
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.n = progress.step
            self._bar.refresh()
        elif progress.step == steps or now - self._shown_at > max(
            _PLAIN_BAR_SECONDS, (now - self._began) / 50
        ):
            bar = progress_bar(progress.step, steps, 20)
            print(f"{bar} step {progress.step}/{steps}, {note}".rstrip(", "), flush=True)
            self._shown_at = now
        else:
            return
        self._shown = shown
