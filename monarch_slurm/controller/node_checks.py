"""What is checked before a generation trains, and the record of what its nodes are like."""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import torch

from monarch_slurm.actor import Future, HostMesh
from monarch_slurm.controller.context import (
    CannotTrainError,
    ControllerContext,
    GenerationContext,
    GenerationView,
)
from monarch_slurm.data.corpus import corpus_has_changed
from monarch_slurm.errors import InputError
from monarch_slurm.node import service
from monarch_slurm.node.service import NodeDescription
from monarch_slurm.recovery.observations import NodeCheckFailed
from monarch_slurm.rundir import events, write_json
from monarch_slurm.train.devices import choose_device, count_gpus

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 60


def unfit_node_error(
    cause: events.FailureCause, node: int, host: str, finding: str
) -> CannotTrainError:
    """The error for a node that cannot train, and whose place another may take."""
    detail = f"{host} {finding.rstrip('.')}."
    return CannotTrainError(events.Failed(cause=cause, step=0, detail=detail, host=host, node=node))


class NodeChecker:
    """Checks each node once, and remembers the answers, so that no recovery waits for them."""

    def __init__(self, context: ControllerContext) -> None:
        self.gpu_counts: dict[int, int] = {}
        self._context, self._pool = context, context.pool
        self._device: tuple[str, int] | None = None
        self._problems: dict[int, Future[str | None]] = {}
        self._descriptions: dict[int, dict[int, Future[NodeDescription]]] = {}
        """The nodes' descriptions, keyed by the number of training nodes and then by host."""
        self._is_data_checked = False

    def require_unchanged_data(self) -> None:
        corpus, inputs = self._context.stored.corpus, self._context.rundir.inputs
        if not self._is_data_checked and corpus_has_changed(corpus, inputs):
            raise InputError(
                "The content of data.files has changed since the run began. "
                "Change it back, then resume."
            )
        self._is_data_checked = True

    def require_healthy(self, context: GenerationContext, hosts: dict[int, int]) -> None:
        """Wait for the quick check of `hosts` (node to host id), and start it on the spares."""
        new = {*hosts.values(), *self._pool.hub.hosts.copy().values()} - self._problems.keys()
        self._problems |= self._pool.ask_agents(new, service.check)
        failed = {}
        for node, host_id in hosts.items():
            while not self._problems[host_id].wait(0.1):
                context.require_current()
            if problem := self._problems[host_id].get():
                failed[node] = problem
        for node, problem in failed.items():
            name, have_all_failed = self._pool.hub.names[node], len(failed) == len(hosts) > 1
            raise CannotTrainError(NodeCheckFailed(node, name, problem, have_all_failed))

    def choose_device(
        self, view: GenerationView, hosts: dict[int, int], wanted: int
    ) -> tuple[str, int]:
        """Return the type of device and the workers per node. A full run has `wanted` nodes."""
        # Count GPUs only on new nodes. On the others, old workers may still fill the GPUs.
        new = {node: host_id for node, host_id in hosts.items() if node not in self.gpu_counts}
        if self._context.recipe.cluster.device != "cpu" and new:
            mesh = HostMesh.from_ids(list(new.values()))
            self.gpu_counts |= zip(new, count_gpus(mesh, view.name), strict=True)
        sharing = 1 if self._context.on_slurm else wanted  # local nodes share one machine
        counts = {node: self.gpu_counts.get(node, 0) // sharing for node in hosts}
        by_name = {view.host_names[node]: count for node, count in counts.items()}
        device, per_node = self._device = self._device or self._first_device(by_name)
        for node, count in counts.items():
            if device == "cuda" and count < per_node:  # a spare must not change the mesh
                finding = f"has {count} GPU(s), and {per_node} are needed"
                raise unfit_node_error("gpu_missing", node, view.host_names[node], finding)
        return device, per_node

    def _first_device(self, gpus: dict[str, int]) -> tuple[str, int]:
        cluster, on_slurm = self._context.recipe.cluster, self._context.on_slurm
        job_has_gpus = on_slurm and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        # Only nodes with enough GPUs decide, so that a node without them is replaced by a spare.
        equipped = {host: n for host, n in gpus.items() if n >= (cluster.procs_per_node or 1)}
        try:
            deciding = equipped if equipped and on_slurm else gpus
            return choose_device(cluster, deciding, job_has_gpus=job_has_gpus)
        except InputError as error:
            is_gpu_build = torch.version.hip or torch.version.cuda
            if job_has_gpus and is_gpu_build and list(gpus.values()) == [0]:
                [host] = gpus  # a job without this node may succeed
                raise CannotTrainError(events.Aborted(error=str(error), host=host)) from None
            raise

    def write_environment(self, generation: int, members: Sequence[int]) -> None:
        """Write the nodes' versions, placements and variables to `generations/N.json`."""
        rundir, hub, present = self._context.rundir, self._pool.hub, self._pool.hub.hosts.copy()
        hosts = {node: present[node] for node in members if node in present}
        answers = self._descriptions.setdefault(len({*members}), {})
        answers |= self._pool.ask_agents({*hosts.values()} - answers.keys(), service.describe)
        kinds: dict[str, dict[str, Any]] = {}  # nodes that are set up alike share an entry
        for node, host_id in hosts.items():
            if not ((answer := answers.get(host_id)) and answer.wait(_ANSWER_SECONDS)):
                continue
            if answer.exception():
                answers.pop(host_id, None)
                continue
            kind = kinds.setdefault(json.dumps(answer.get()), {"hosts": [], **answer.get()})
            kind["hosts"].append(hub.names[node])
        path = rundir.generations / f"{generation}.json"
        try:
            path.parent.mkdir(exist_ok=True)
            # It is private, because `env` and `slurm.setup` set some of the variables in it.
            write_json(path, {"nodes": list(kinds.values())}, durable=False, private=True)
        except OSError as error:
            logger.warning("Cannot write %s: %s", path, error)
