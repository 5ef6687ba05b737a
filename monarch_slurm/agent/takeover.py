"""Spreads out the calls to slurmctld of agents that have no controller.

A site's rate limit (`rl_enable`) by default allows a user 30 calls, and then two a second. If all
agents asked at once, the one call that requeues the job would wait behind the others.

Makes this node the head.

How agents that have lost the controller find out whether they, or it, are the ones cut off.
"""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from monarch_slurm.actor.transport import AuthenticatedServer, ConnectionInfo, connect
from monarch_slurm.recovery.policy import is_majority
from monarch_slurm.rundir import RunDir, known_fields, read_json, write_json
from monarch_slurm.rundir.logs import open_log
from monarch_slurm.slurm.signals import slurm_signals_blocked

_HEAD_START_SECONDS = 10
_SECONDS_PER_NODE = 1


def stagger_seconds(node: int, alive: Iterable[int]) -> float:
    """How long `node` lets others go first. The lowest node that is alive does not wait.

    The others still get a turn, because the lowest may be unable to reach slurmctld.
    """
    if any(other < node for other in alive):
        return _HEAD_START_SECONDS + node * _SECONDS_PER_NODE
    return 0


def start_controller(rundir: RunDir, job_epoch: int, *takeover: str) -> subprocess.Popen[bytes]:
    """Call it on the main thread, with which the controller dies."""
    command = [sys.executable, "-u", "-m", "monarch_slurm.controller"]
    command += [str(rundir), str(job_epoch), str(os.getpid()), *takeover]
    with slurm_signals_blocked(), open_log(rundir.controller_log) as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


AgentState: TypeAlias = Literal["hearing", "starting", "waiting"]
"""It hears the controller, has just started one, or has none."""

_ANSWER_SECONDS = 2
_AT_ONCE = 256


@dataclass(frozen=True)
class Poll:
    stances: dict[int, str]
    """Of the nodes that answered."""

    def is_quorum(self, voters: set[int], breaks_tie: Callable[[], bool]) -> bool:
        """`voters` are the nodes not known to be lost."""
        return is_majority(len(self.stances), len(voters | self.stances.keys()), breaks_tie)


class PeerPoller:
    def __init__(
        self,
        rundir: RunDir,
        job_epoch: int,
        node: int,
        address: str,
        stance: Callable[[], AgentState],
    ) -> None:
        self._rundir = rundir
        self._job_epoch = job_epoch
        key = secrets.token_bytes(32)

        def answer(connection: socket.socket) -> None:
            connection.sendall(stance().encode())
            connection.recv(1)

        ours = ConnectionInfo(*AuthenticatedServer(address, key, answer).server_address, key.hex())
        with contextlib.suppress(OSError):  # the node must join, so that the quick check names it
            (card := rundir.agent_address(job_epoch, node)).parent.mkdir(exist_ok=True)
            write_json(card, asdict(ours), durable=False, private=True)

    def poll(self, nodes: Sequence[int]) -> Poll:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            stances = dict(zip(nodes, threads.map(self._ask, nodes), strict=True))
        return Poll({node: stance for node, stance in stances.items() if stance})

    def _ask(self, node: int) -> str:
        try:
            card = read_json(self._rundir.agent_address(self._job_epoch, node))
            agent = ConnectionInfo(**known_fields(ConnectionInfo, card))
            place, key = (agent.address, agent.port), bytes.fromhex(agent.key)
            with connect(place, key, _ANSWER_SECONDS) as connection:
                return connection.recv(16).decode()
        except (OSError, ValueError):
            return ""
