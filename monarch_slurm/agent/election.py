"""How agents that have lost the controller find out whether they, or it, are the ones cut off."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

from monarch_slurm.actor.doorway import AuthenticatedServer, ConnectionInfo, connect
from monarch_slurm.policy import is_majority
from monarch_slurm.rundir import RunDir, known_fields, read_json, write_json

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

        ours = ConnectionInfo(*AuthenticatedServer(address, key, answer).place, key.hex())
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
