"""Starts TensorBoard for a run, or for a folder of runs."""

import getpass
import logging
import os
import secrets
import shlex
import socket
from pathlib import Path
from urllib.parse import urlsplit

from monarch_slurm.errors import InputError
from monarch_slurm.rundir import RunDir

_LOOPBACK = "127.0.0.1"


def serve(directory: str, port: int) -> str:
    """Start TensorBoard in a thread, and return its address. Port 0 asks for a free one.

    Every user of a login node can reach its loopback, and TensorBoard has no password, so the
    address has a random path. TensorBoard's separate data server would answer anyone, and is off.
    """
    logdir = _logdir(RunDir(directory))
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 1 to 65535, not {port}.")
    try:
        from tensorboard import default, program
    except ModuleNotFoundError as error:
        raise InputError(
            f"TensorBoard cannot start: {error}. Its release 2.20 does not work with a recent "
            "setuptools. Run `pip install --upgrade tensorboard`."
        ) from None

    for name in ("tensorboard", "werkzeug"):
        logging.getLogger(name).setLevel(logging.ERROR)
    board = program.TensorBoard(default.get_plugins())
    board.configure(
        ["tensorboard"],
        logdir=str(logdir),
        host=_LOOPBACK,
        port=port,
        path_prefix=f"/{secrets.token_urlsafe(16)}",
        load_fast="false",
    )
    try:
        return str(board.launch())
    except program.TensorBoardServerException as error:
        raise InputError(f"{error.msg}. Leave out --port to get a free one.") from None


def directions(address: str) -> str:
    """Say where TensorBoard is, and which SSH tunnel reaches it."""
    port = urlsplit(address).port
    try:
        login = f"{getpass.getuser()}@{socket.gethostname()}"
    except KeyError:  # A container may not know the user's name.
        login = socket.gethostname()
    tunnel = shlex.join(["ssh", "-N", "-L", f"{port}:{_LOOPBACK}:{port}", login])
    return (
        f"TensorBoard is at {address} until Ctrl-C.\n"
        f"From another machine, run this there first:\n  {tunnel}"
    )


def _logdir(given: RunDir) -> Path:
    if given.journal.is_dir():
        return given.tensorboard
    patterns = [os.path.join(*"*" * depth, given.journal.name) for depth in (1, 2)]
    if not any(any(given.path.glob(pattern)) for pattern in patterns):
        raise InputError(f"{given} is neither a run directory nor a folder of them.")
    return given.path
