"""Prints a run's events, output and progress while `run` or `submit --wait` waits for it."""

import contextlib
import time

from monarch_slurm.report.format import (
    format_duration,
    format_event,
    is_terminal,
    progress_bar,
    shorten,
)
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.logs import GrowingLog

_PLAIN_BAR_SECONDS = 5
_BAR_COLUMNS = 14
"""The least room for the percentage and the bar. The text gets the rest of the line."""


class _TerminalBar:
    """A progress bar that stays below the other output on a terminal."""

    def __init__(self, step: int, steps: int) -> None:
        from rich import progress
        from rich.console import Console

        self._progress = progress.Progress(
            progress.TaskProgressColumn(),
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=Console(),
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
            speed_estimate_period=600,
        )
        self._task = self._progress.add_task("", total=steps, completed=step)
        self._progress.start()
        self._progress.console.show_cursor()  # A killed process could not bring it back.

    def update(self, step: int, note: str) -> None:
        """Redraw. The most useful figures come first, as a narrow terminal cuts off the last."""
        self._progress.update(self._task, completed=step)
        task = self._progress.tasks[0]
        left, speed = task.time_remaining, task.speed
        parts = [
            f"{step}/{task.total}",
            left and f"{format_duration(left)} left",
            note,
            speed and (f"{speed:.2f} step/s" if speed >= 1 else f"{1 / speed:.2f} s/step"),
            f"{format_duration(task.elapsed or 0)} so far",
        ]
        text = ", ".join(str(part) for part in parts if part)
        text = shorten(text, self._progress.console.width - _BAR_COLUMNS)
        self._progress.update(self._task, description=text, refresh=True)

    def write_above(self, text: str) -> None:
        """Print text exactly as it is: rich neither wraps raw segments nor reads markup in them."""
        from rich.segment import Segment, Segments

        self._progress.console.print(Segments([Segment(text)]), crop=False)

    def close(self) -> None:
        self._progress.stop()


class ProgressPrinter:
    """Prints the events from `first_epoch` on, and the progress as a bar or as plain lines."""

    def __init__(self, rundir: RunDir, first_epoch: int) -> None:
        self._rundir = rundir
        self._run_state = RunState()
        self._unprinted = [
            event for epoch, event in self._run_state.update(rundir) if epoch >= first_epoch
        ]
        self._bar: _TerminalBar | None = None
        self._output = GrowingLog(rundir.output_log)
        self._tracker_notes = GrowingLog(rundir.trackers_log)
        self._shown: object = None
        self._shown_at = 0.0
        self._began = time.monotonic()

    def update(self) -> RunState:
        """Print what is new, and return the run's state. The next call updates that same object.

        That state does not keep the journal's entries.
        """
        with contextlib.suppress(OSError):  # The file system may be away for a moment.
            self._unprinted += [event for _, event in self._run_state.update(self._rundir)]
        with contextlib.suppress(OSError):  # A lost terminal must not end the run.
            self._print()
        return self._run_state

    def _print(self) -> None:
        state = self._run_state.state
        if state == "completed":
            self._show_progress()
        if state != "running" and self._bar is not None:
            self._bar.close()
            self._bar = None
        unprinted, self._unprinted = self._unprinted, []
        for event in unprinted:
            if isinstance(event, events.Finished | events.Restarted | events.Requeued):
                self._show_output()
            if line := format_event(event):
                self._write(f"{line}\n")
        self._show_output()
        if notes := self._tracker_notes.new_lines():
            self._write(notes)
        if state == "running":
            self._show_progress()

    def _show_output(self) -> None:
        """Print new output of the user's script or program. The built-in trainer's is not shown."""
        launch = self._run_state.launch
        if launch and not launch.steps and (text := self._output.new_lines()):
            self._write(text)

    def _write(self, text: str) -> None:
        if self._bar:
            self._bar.write_above(text)
        else:
            print(text, end="", flush=True)

    def _show_progress(self) -> None:
        progress = self._rundir.read_progress()
        steps = self._run_state.steps
        shown = (progress.step, progress.validation_loss)
        if not (steps and progress.step) or shown == self._shown:
            return
        losses = {"loss": progress.loss, "validation": progress.validation_loss}
        note = ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items() if loss is not None)
        now = time.monotonic()
        # In a log, the lines come less often as the run gets longer.
        is_due = now - self._shown_at > max(_PLAIN_BAR_SECONDS, (now - self._began) / 50)
        if is_terminal():
            self._bar = self._bar or _TerminalBar(progress.step, steps)
            self._bar.update(progress.step, note)
        elif is_due or progress.step == steps:
            bar = progress_bar(progress.step, steps, 20)
            print(f"{bar} step {progress.step}/{steps}, {note}".rstrip(", "), flush=True)
            self._shown_at = now
        else:
            return
        self._shown = shown
