"""Where the workers of this node sit. The agent works it out once, and each worker asks it."""

import os
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from monarch_slurm.actor import ActorError, runtime
from monarch_slurm.actor.calls import run_in
from monarch_slurm.actor.messages import RELAY_PROC
from monarch_slurm.errors import InputError
from monarch_slurm.node.binding import bind
from monarch_slurm.node.cores import parse_cpu_masks
from monarch_slurm.node.placing import Seat, place
from monarch_slurm.recipe.layout import Layout
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.machine import Device, Machine
from monarch_slurm.rocm.sysfs import MalformedError
from monarch_slurm.rocm.topology import read_machine
from monarch_slurm.rocm.visibility import masked, worker_variables
from monarch_slurm.slurm.job import Job

_plans: dict[str, list[Seat]] = {}
_given: list[Seat] = []
_planning = threading.Lock()  # all of a node's workers ask at once


def granted_here(recipe: Recipe) -> list[Device]:
    """The GPUs that this node's workers see, in torch's order. Empty if the tree is malformed."""
    machine, _ = _machine_at(recipe.cluster.sysfs)
    variables = worker_variables(os.environ, recipe.env)
    return [machine.gpus[index] for index in masked(machine, variables)]


def seats_here(
    recipe: Recipe, count: int, layout: Layout | None, gpus: int | None = None
) -> list[Seat]:
    """In an agent: the seats of its machine's `count` workers.

    `gpus` is how many torch finds there, or 0 for a run on CPUs. None takes the tree's word.
    """
    key = repr((recipe.cluster, recipe.env, count, layout, gpus))
    with _planning:
        if key not in _plans:
            _plans[key] = _plan(recipe, count, layout, gpus)
        _given[:] = _plans[key]
        return list(_plans[key])


def seats_given() -> list[Seat]:
    """In an agent: those that its workers last asked for."""
    with _planning:
        return list(_given)


def take_seat(recipe: Recipe, count: int, layout: Layout | None, gpus: int, slot: int) -> Seat:
    """In a worker: asks its agent, prints any warning, and binds itself."""
    agent = (runtime.current().host, RELAY_PROC)
    try:
        seat = run_in([agent], seats_here, recipe, count, layout, gpus).get()[0][slot]
    except ActorError as error:
        if isinstance(error.exception, InputError):
            raise error.exception from None
        raise
    if seat.warning:
        print(f"Warning: {seat.warning}")
    bind(seat)
    return seat


def _plan(recipe: Recipe, count: int, layout: Layout | None, gpus: int | None) -> list[Seat]:
    cluster, variables = recipe.cluster, worker_variables(os.environ, recipe.env)
    machine, problem = _machine_at(cluster.sysfs)
    devices = granted_here(recipe)
    on_gpus = cluster.device != "cpu" and bool(devices if gpus is None else gpus)
    if on_gpus and machine.gpus and gpus not in (None, len(devices)):
        problem = (
            f"torch finds {gpus} GPU(s), but {cluster.sysfs} and the masks give {len(devices)}."
        )
        devices = []
    are_known = bool(devices)
    if not devices and (on_gpus or not machine.gpus):
        devices = [Device()] * (gpus or _count_by_masks(variables))
    masks, allowed = parse_cpu_masks(cluster.cpu_masks, count), os.sched_getaffinity(0)
    wants_binding = bool(masks or Job.surrounding() or (on_gpus and are_known))
    seats = place(
        machine,
        devices,
        count,
        layout if are_known else None,
        allowed,
        threads=cluster.threads_per_proc or _threads(variables, len(allowed), count, on_gpus),
        masks=masks,
        on_gpus=on_gpus,
        binds=cluster.bind == "on" or (cluster.bind == "auto" and wants_binding),
    )
    if not problem:
        return seats
    problem += " GPUs are used in their plain order, and cores are chosen without regard to them."
    return [replace(seat, warning=f"{problem} {seat.warning or ''}".strip()) for seat in seats]


def _threads(variables: Mapping[str, str], cpus: int, count: int, on_gpus: bool) -> int | None:
    """On CPUs the number decides the rounding, so it must not depend on the binding."""
    if asked := re.match(r"\s*([1-9][0-9]{0,5})", variables.get("OMP_NUM_THREADS", "")):
        return int(asked[1])
    cpus = min(cpus, int(variables.get("SLURM_CPUS_PER_TASK", cpus)))
    return None if on_gpus else max(cpus // count, 1)


def _count_by_masks(variables: Mapping[str, str]) -> int:
    """Without a tree, all that is known of the GPUs is how many the masks name."""
    named = {token.strip() for token in variables.get("ROCR_VISIBLE_DEVICES", "").split(",")}
    later = {name: mask for name, mask in variables.items() if name != "ROCR_VISIBLE_DEVICES"}
    count = sum(bool(re.fullmatch(r"(?i)[0-9]+|GPU-[0-9a-f]+", token)) for token in named)
    return len(masked(Machine(gpus=(Device(),) * count), later))


@cache
def _machine_at(sysfs: str) -> tuple[Machine, str | None]:
    """With what kept it from being read."""
    try:
        return read_machine(Path(sysfs)), None
    except MalformedError as error:
        return Machine(), str(error)
