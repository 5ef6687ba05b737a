"""Meshes of hosts, and the starting of processes on them."""

import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.calls import Targets, ping_all, targets_of
from monarch_slurm.actor.consecutive import IntRanges
from monarch_slurm.actor.future import Future, run_in_background
from monarch_slurm.actor.messages import RELAY_PROC, SERVICE, Address
from monarch_slurm.actor.ownership import ProcCharge, current_owner
from monarch_slurm.actor.payload import pack, unsendable
from monarch_slurm.actor.proc_mesh import ProcGrid, ProcMesh
from monarch_slurm.actor.shape import Extent, Mesh


class HostMesh(Mesh[int]):
    @classmethod
    def from_ids(cls, host_ids: Sequence[int]) -> Self:
        """Returns a mesh of these hosts, along the dimension `hosts`."""
        return cls(Extent(["hosts"], [len(host_ids)]), host_ids)

    @property
    def host_ids(self) -> list[int]:
        """The hosts' ids, in rank order."""
        return self._members

    @property
    def initialized(self) -> Future[bool]:
        targets = targets_of(enumerate((host, RELAY_PROC) for host in self._members))
        return ping_all(targets, SERVICE, True)

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
        proc_bind: None = None,
        bootstrap_command: None = None,
    ) -> ProcMesh:
        """Start processes on every host, and return at once. Their dimensions follow the hosts'.

        `bootstrap` finishes in each before an actor is built. `name` tags their output.
        """
        if proc_bind is not None or bootstrap_command is not None:
            raise NotImplementedError(
                "proc_bind and bootstrap_command are not supported. `bootstrap` can call "
                "os.sched_setaffinity and set variables."
            )
        if per_host is not None and not isinstance(per_host, Mapping):
            raise TypeError(
                f'per_host names its dimensions, as in {{"gpus": 4}}, not {per_host!r}.'
            )
        local = Extent(per_host or {}, (per_host or {}).values())
        if not all(isinstance(size, int) and size > 0 for size in local.sizes):
            raise ValueError(f"Each dimension needs a whole number of at least 1, not {local}.")
        extent = Extent([*self.extent, *local], [*self.extent.sizes, *local.sizes])
        try:
            packed = pack(bootstrap) if bootstrap else None
        except Exception as error:
            raise unsendable("bootstrap", error) from error
        here = runtime.current_runtime()
        search_path = [os.path.abspath(f) if type(f) is str else f for f in sys.path]
        heritage = messages.Heritage(pickle.dumps(search_path), here.main, here.hosts, packed)
        label = re.sub(r"[^\w.-]", "_", name or "rank")[:100]  # it names a log file

        def start(targets: Targets, watch: Address) -> None:
            for host, on_host in targets.items():
                here.send(messages.StartProcs(host, on_host, watch, label, heritage))

        hosts = IntRanges(self._members)
        grid = ProcGrid(here.unique_name(name or "procs"), hosts, local.nelements)
        mesh = ProcMesh(extent, grid)
        mesh._charge = ProcCharge(grid.name, mesh._members, start)
        mesh._charge.begin()
        return mesh

    def stop(self) -> Future[None]:
        """Stop the caller's proc meshes that lie within these hosts. The hosts stay usable."""
        hosts = set(self._members)
        stopping = [
            charge.stop()
            for charge in list(current_owner().charges.values())
            if isinstance(charge, ProcCharge) and charge.targets.keys() <= hosts
        ]

        def wait() -> None:
            for future in stopping:
                future.get()

        return run_in_background(wait)

    shutdown = stop

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.stop()


def this_host() -> HostMesh:
    """The calling machine, as a mesh with no dimensions."""
    return HostMesh(Extent([], []), [runtime.current_runtime().host])


def all_hosts() -> HostMesh:
    """The nodes of the run, along the dimension `hosts`. In a plain script, this machine alone."""
    hosts = runtime.current_runtime().hosts
    return HostMesh(Extent(["hosts"], [len(hosts)]), hosts)
