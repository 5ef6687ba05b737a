"""The record of what a generation ran on: versions, seats and tuning variables."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from monarch_slurm.actor.calls import run_on_hosts
from monarch_slurm.controller.setting import ControllerContext
from monarch_slurm.node import chores
from monarch_slurm.rundir import write_json

_ANSWER_SECONDS = 60


def record_conditions(setting: ControllerContext, generation: int, nodes: Sequence[int]) -> None:
    """Writes `generations/N.json`, in which nodes that are set up alike share an entry."""
    hub, answers = setting.hub, setting.known.descriptions.setdefault(len(nodes), {})
    present = hub.hosts.copy()
    hosts = {node: present[node] for node in nodes if node in present}
    answers |= run_on_hosts({*hosts.values()} - answers.keys(), chores.describe)
    kinds: dict[str, dict[str, Any]] = {}
    for node, host in hosts.items():
        if not ((answer := answers.get(host)) and answer._wait(_ANSWER_SECONDS)):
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
