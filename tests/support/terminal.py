"""Runs a command on a real pseudo-terminal."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import time
from pathlib import Path

OURS = [sys.executable, "-m", "monarch_slurm"]


@contextlib.contextmanager
def terminal(command, folder):
    """Yield a function that types keys and waits for an answer, and the process."""
    ours, theirs = pty.openpty()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "TERM": "xterm", "HOME": str(folder), "COLUMNS": "200"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    # A suite that runs in the background ignores Ctrl-C, and would pass that on.
    command = ["env", "--default-signal=INT", *command]
    process = subprocess.Popen(["setsid", "--ctty", *command], env=env, cwd=folder, **streams)

    def converse(keys, answer):
        os.write(ours, keys.encode())
        heard, deadline = b"", time.monotonic() + 60
        while answer.encode() not in heard:
            assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], heard
            heard += os.read(ours, 4096)
        return heard.decode()

    try:
        yield converse, process
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
