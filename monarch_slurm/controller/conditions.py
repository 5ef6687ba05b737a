"""What a generation runs on: the nodes' quick checks, and the record of their set-up."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from monarch_slurm.actor import Future
from monarch_slurm.actor.calls import run_on_hosts
from monarch_slurm.controller.setting import Setting
from monarch_slurm.node import chores
from monarch_slurm.rundir import write_json

R = TypeVar("R")

_ANSWER_SECONDS = 5


def quick_checks(setting: Setting, hosts: Iterable[int]) -> list[Future[str | None]]:
    """Spares are checked along with `hosts`, so that no recovery has to wait for that."""
    checks = setting.known.checks
    _ask_once(checks, [*(hosts := list(hosts)), *setting.hub.hosts.copy().values()], chores.check)
    return [checks[host] for host in hosts]


def record_conditions(setting: Setting, generation: int, nodes: Sequence[int]) -> None:
    """Writes `generations/N.json`, in which nodes that are set up alike share an entry."""
    hub, answers = setting.hub, setting.known.descriptions
    present = hub.hosts.copy()
    hosts = {node: present[node] for node in nodes if node in present}
    _ask_once(answers, hosts.values(), chores.describe)
    kinds: dict[str, dict[str, Any]] = {}
    for node, host in hosts.items():
        if not answers[host]._wait(_ANSWER_SECONDS) or answers[host].exception():
            return
        found = answers[host].get()
        kinds.setdefault(json.dumps(found), {"hosts": [], **found})["hosts"].append(hub.names[node])
    setting.rundir.generations.mkdir(exist_ok=True)
    path = setting.rundir.generations / f"{generation}.json"
    write_json(path, {"nodes": [*kinds.values()]}, durable=False)


def _ask_once(
    answers: dict[int, Future[R]], hosts: Iterable[int], function: Callable[[], R]
) -> None:
    answers |= run_on_hosts({*hosts} - answers.keys(), function)
