"""Starts TensorBoard for a run, or for a folder of runs."""

import getpass
import importlib.metadata
import logging
import os
import pkgutil
import secrets
import shlex
import socket
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from monarch_slurm.errors import InputError
from monarch_slurm.rundir import RunDir

_LOOPBACK = "127.0.0.1"
_PLUGINS = (
    "core.core_plugin:CorePluginLoader",
    "metrics.metrics_plugin:MetricsPlugin",
    "scalar.scalars_plugin:ScalarsPlugin",
    "custom_scalar.custom_scalars_plugin:CustomScalarsPlugin",
    "image.images_plugin:ImagesPlugin",
    "audio.audio_plugin:AudioPlugin",
    "graph.graphs_plugin:GraphsPlugin",
    "distribution.distributions_plugin:DistributionsPlugin",
    "histogram.histograms_plugin:HistogramsPlugin",
    "text.text_plugin:TextPlugin",
    "pr_curve.pr_curves_plugin:PrCurvesPlugin",
    "hparams.hparams_plugin:HParamsPlugin",
    "mesh.mesh_plugin:MeshPlugin",
)


def serve(directory: str, port: int) -> str:
    """Starts TensorBoard in a thread, and returns its address. Port 0 asks for a free one.

    Every user of a login node can reach its loopback, and TensorBoard has no password, so the
    address has a random path. TensorBoard's separate data server would answer anyone, and is off.
    """
    logdir = _logdir(RunDir(directory))
    if not 0 <= port < 2**16:
        raise InputError(f"--port must be from 1 to 65535, not {port}.")
    from tensorboard import program

    for chatty in ("tensorboard", "werkzeug"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    board = program.TensorBoard(_plugins())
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


def _plugins() -> list[Any]:
    """TensorBoard 2.20's own list needs `pkg_resources`, which setuptools no longer has."""
    built_in = [pkgutil.resolve_name(f"tensorboard.plugins.{name}") for name in _PLUGINS]
    installed = importlib.metadata.entry_points(group="tensorboard_plugins")
    return [*built_in, *(entry.load() for entry in installed)]


def directions(address: str) -> str:
    port = urlsplit(address).port
    try:
        login = f"{getpass.getuser()}@{socket.gethostname()}"
    except KeyError:  # a container that does not know the user's name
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
