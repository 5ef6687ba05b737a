"""What agents need to replace a lost controller: a poll of their peers, and a way to start one."""

import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Literal, TypeAlias

from monarch_slurm.actor.transport import AuthenticatedServer, ConnectionInfo, connect
from monarch_slurm.recovery.policy import is_majority
from monarch_slurm.rundir import RunDir, known_fields, read_json, write_json
from monarch_slurm.rundir.logs import open_log
from monarch_slurm.slurm.signals import slurm_signals_blocked

logger = logging.getLogger(__name__)

AgentState: TypeAlias = Literal["hearing", "starting", "waiting"]
"""Whether an agent is in touch with a controller, has just started one, or is waiting for one."""

_POLL_SECONDS = 2
_POLL_THREADS = 256
_HEAD_START_SECONDS = 10
_SECONDS_PER_NODE = 1


def stagger_seconds(node: int, alive: Iterable[int]) -> float:
    """Returns how long `node` waits before calling slurmctld. The lowest live node does not wait.

    A site's rate limit (`rl_enable`) by default allows a user 30 calls, and then two a second. If
    all agents asked at once, the one call that requeues the job would wait behind the others. They
    still get a turn, because the lowest may be unable to reach slurmctld.
    """
    if any(other < node for other in alive):
        return _HEAD_START_SECONDS + node * _SECONDS_PER_NODE
    return 0


def start_controller(rundir: RunDir, job_epoch: int, *takeover: str) -> subprocess.Popen[bytes]:
    """Starts a controller here. Call it on the main thread, as the child dies with its thread."""
    command = [sys.executable, "-u", "-m", "monarch_slurm.controller"]
    command += [str(rundir), str(job_epoch), str(os.getpid()), *takeover]
    with slurm_signals_blocked(), open_log(rundir.controller_log) as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def is_quorum(reached: Set[int], voters: Set[int], breaks_tie: Callable[[], bool]) -> bool:
    """Whether a majority answered. `voters` are the nodes that are not known to be lost."""
    return is_majority(len(reached), len({*voters, *reached}), breaks_tie)


class PeerPoller:
    """Polls the other agents to learn who is cut off, and answers their polls by calling `ask`."""

    def __init__(
        self, rundir: RunDir, job_epoch: int, node: int, address: str, ask: Callable[[], AgentState]
    ) -> None:
        self._rundir = rundir
        self._job_epoch = job_epoch
        key = secrets.token_bytes(32)

        def answer(connection: socket.socket) -> None:
            connection.sendall(ask().encode())
            connection.recv(1)

        ours = ConnectionInfo(*AuthenticatedServer(address, key, answer).server_address, key.hex())
        path = rundir.agent_address(job_epoch, node)
        try:
            path.parent.mkdir(exist_ok=True)
            write_json(path, asdict(ours), durable=False, private=True)
        except OSError as error:  # the node must still join, so that the quick check names it
            logger.warning("Other agents will not find this one: %s", error)

    def poll(self, nodes: Sequence[int]) -> dict[int, str]:
        """Returns the state of each node that answers."""
        with ThreadPoolExecutor(_POLL_THREADS) as threads:
            states = dict(zip(nodes, threads.map(self._ask, nodes), strict=True))
        return {node: state for node, state in states.items() if state}

    def _ask(self, node: int) -> str:
        try:
            fields = read_json(self._rundir.agent_address(self._job_epoch, node))
            agent = ConnectionInfo(**known_fields(ConnectionInfo, fields))
            with connect(
                (agent.address, agent.port), bytes.fromhex(agent.key), _POLL_SECONDS
            ) as peer:
                return peer.recv(16).decode()
        except (OSError, ValueError):
            return ""
