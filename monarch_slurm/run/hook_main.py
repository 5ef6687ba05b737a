"""The process that runs a hook and enforces its time limit: `hook_main.py SECONDS`.

It imports nothing of ours, so that it starts at once, also in a job that is being ended.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

COMMAND = "MONARCH_SLURM_HOOK"
"""The variable that holds the command."""


def _note(text: str) -> None:
    stamp, event = time.strftime("%Y-%m-%d %H:%M:%S"), os.environ["MONARCH_SLURM_EVENT"]
    with contextlib.suppress(OSError):
        print(f"{stamp}  {event}: the hook {text}", flush=True)


def run_hook(seconds: float) -> None:
    """Run the hook's command in bash, and kill it after `seconds`."""
    # Slurm signals every process of a job. Ignore those signals; the command inherits that.
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    _note(f"starts on {os.uname().nodename}")
    shell = subprocess.Popen(["bash", "-c", f'eval "${COMMAND}"'], start_new_session=True)
    try:
        _note(f"ended with status {shell.wait(seconds)}")
    except subprocess.TimeoutExpired:
        os.killpg(shell.pid, signal.SIGKILL)
        _note(f"was killed after {seconds:g} s, the limit")


if __name__ == "__main__":
    run_hook(float(sys.argv[1]))
