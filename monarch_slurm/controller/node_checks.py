"""Makes sure that a generation's nodes are fit to train, and settles on which device.

The record of what a generation ran on: versions, seats and tuning variables.
"""

import contextlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch_slurm.actor import Extent, HostMesh, run_on_hosts
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.node import service
from monarch_slurm.rundir import events, write_json
from monarch_slurm.train.devices import choose_device, count_gpus


class UnfitError(Exception):
    """Another node may take this one's place."""

    def __init__(self, cause: events.FailureCause, node: int, host: str, finding: str) -> None:
        detail = f"{host} {finding.rstrip('.')}."
        self.failure = events.Failed(cause=cause, step=0, detail=detail, host=host, node=node)


class NodeError(Exception):
    """Ends the run, unless a job without this node can be had."""

    def __init__(self, host: str, error: str) -> None:
        self.ending = events.Aborted(error=error, host=host)


def require_sound(
    setting: ControllerContext, nodes: Sequence[int], hosts: HostMesh, meanwhile: Callable[[], None]
) -> None:
    """Spares are checked along with `nodes`, so that no recovery has to wait for that."""
    hub, checks, members = setting.hub, setting.known.checks, hosts.host_ids
    checks |= run_on_hosts({*members, *hub.hosts.copy().values()} - checks.keys(), service.check)
    problems = {}
    for node, host in zip(nodes, members, strict=True):
        while not checks[host].wait(0.1):
            meanwhile()
        if problem := checks[host].get():
            problems[node] = problem
    for node, problem in problems.items():
        if not setting.on_slurm or len(problems) == len(nodes) > 1:
            raise MonarchSlurmError(
                f"Every node failed the quick check, so the cause is hardly in one of them. On "
                f"{hub.names[node]}, {problem.rstrip('.')}. `monarch-slurm doctor` can say more."
            )
        raise UnfitError(
            "failed_check", node, hub.names[node], f"failed the quick check: {problem}"
        )


def settle_device(
    setting: ControllerContext, nodes: Sequence[int], hosts: HostMesh, wanted: int, name: str
) -> tuple[str, int]:
    """Its type, and the workers a node. `wanted` is the number of nodes in a whole run."""
    cluster, known, names = setting.stored.recipe.cluster, setting.known, setting.hub.names
    # On new nodes only: on the others, the last generation's workers may still fill the GPUs.
    new = {n: host for n, host in zip(nodes, hosts.host_ids, strict=True) if n not in known.gpus}
    if cluster.device != "cpu" and new:
        mesh = HostMesh(Extent(["hosts"], [len(new)]), [*new.values()])
        known.gpus |= zip(new, count_gpus(mesh, name), strict=True)
    sharing = 1 if setting.on_slurm else wanted  # then they are one machine
    counts = {node: known.gpus.get(node, 0) // sharing for node in nodes}
    if known.device is None:
        by_name = {names[node]: count for node, count in counts.items()}
        job_has_gpus = setting.on_slurm and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        # The nodes that have their GPUs decide, so that one without is replaced like a spare.
        needed = cluster.procs_per_node or 1
        equipped = {host: count for host, count in by_name.items() if count >= needed}
        is_slurms_gpu_job = job_has_gpus and (torch.version.hip or torch.version.cuda)
        try:
            known.device = choose_device(
                cluster,
                equipped if equipped and setting.on_slurm else by_name,
                job_has_gpus=job_has_gpus,
            )
        except InputError as error:
            if is_slurms_gpu_job and [*counts.values()] == [0]:
                raise NodeError(names[nodes[0]], str(error)) from None
            raise
    device, per_node = known.device
    for node, count in counts.items():
        if device == "cuda" and count < per_node:  # a spare must not change the layout
            finding = f"has {count} GPU(s), and {per_node} are needed"
            raise UnfitError("gpu_missing", node, names[node], finding)
    return device, per_node


_ANSWER_SECONDS = 60


def record_conditions(setting: ControllerContext, generation: int, nodes: Sequence[int]) -> None:
    """Writes `generations/N.json`, in which nodes that are set up alike share an entry."""
    hub, answers = setting.hub, setting.known.descriptions.setdefault(len(nodes), {})
    present = hub.hosts.copy()
    hosts = {node: present[node] for node in nodes if node in present}
    answers |= run_on_hosts({*hosts.values()} - answers.keys(), service.describe)
    kinds: dict[str, dict[str, Any]] = {}
    for node, host in hosts.items():
        if not ((answer := answers.get(host)) and answer.wait(_ANSWER_SECONDS)):
            continue
        if answer.exception():
            answers.pop(host, None)
            continue
        found = answer.get()
        kinds.setdefault(json.dumps(found), {"hosts": [], **found})["hosts"].append(hub.names[node])
    with contextlib.suppress(OSError):
        setting.rundir.generations.mkdir(exist_ok=True)
        path = setting.rundir.generations / f"{generation}.json"
        # It is private, because `env` and `slurm.setup` set some of the variables in it.
        write_json(path, {"nodes": [*kinds.values()]}, durable=False, private=True)
