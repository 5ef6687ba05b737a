"""Writes what the workers print, folded, to the run's output log."""

import contextlib
import shlex

from monarch_slurm.actor.debugging import Pause, set_pause_handler
from monarch_slurm.actor.host import CappedLog, OutputLine, format_line
from monarch_slurm.actor.network import Hub
from monarch_slurm.rundir import RunDir


def keep_output(hub: Hub, rundir: RunDir) -> None:
    def write(lines: list[OutputLine]) -> None:
        with contextlib.closing(CappedLog(rundir.output_log)) as log:
            log.write("".join(map(format_line, lines)).encode(errors="replace"))

    def announce(pause: Pause) -> None:
        command = f"monarch-slurm debug {shlex.quote(str(rundir))}"
        text = f"{pause} is paused. Attach with: {command}"
        hub.relay.output.add(("breakpoint", 2, text, []))

    hub.relay.output.emit = write
    set_pause_handler(announce)
