"""Collects the nodes' sensor readings, and tells of hardware that begins to fail."""

import contextlib
import math
import time
from collections.abc import Callable
from statistics import fmean

from monarch_slurm import clock, events
from monarch_slurm.actor import Future
from monarch_slurm.actor.calls import run_on_hosts
from monarch_slurm.controller.authority import Authority
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.setting import Setting
from monarch_slurm.node import chores
from monarch_slurm.node.sensors import NodeReading
from monarch_slurm.rundir import write_json

_ANSWER_SECONDS = 2
_CURVES: dict[str, tuple[str, Callable[[list[float]], float]]] = {
    "utilization": ("utilization", fmean),
    "memory_activity": ("memory_activity", fmean),
    "memory_used_gib": ("memory_used_bytes", lambda sizes: max(sizes) / 2**30),
    "temperature_celsius": ("temperature_celsius", max),
    "power_watts": ("power_watts", sum),
    "correctable_errors": ("correctable_errors", sum),
    "uncorrectable_errors": ("uncorrectable_errors", sum),
    "xgmi_errors": ("xgmi_errors", sum),
}


class Health:
    def __init__(self, setting: Setting, authority: Authority) -> None:
        self._setting = setting
        self._authority = authority
        self._period = setting.stored.recipe.cluster.telemetry_seconds
        self._asked: dict[int, Future[NodeReading | None]] = {}
        self._asked_at = -math.inf
        self._without_gpus: set[int] = set()
        self._ailing: dict[int, str] = {}

    def next_event(self, generation: Generation) -> events.NodeAiling | None:
        if self._period is None:
            return None
        hub, age = self._setting.hub, time.monotonic() - self._asked_at
        if not self._asked and age > self._period and generation.is_working:
            hosts = {*hub.hosts.copy().values()} - self._without_gpus
            self._asked, self._asked_at = run_on_hosts(hosts, chores.sensors), time.monotonic()
        elif self._asked and (
            age > _ANSWER_SECONDS or all(answer._is_ready() for answer in self._asked.values())
        ):
            self._publish(self._take_readings(), generation)
        for node in self._ailing.keys() - self._authority.standing.roster.ailing:
            return events.NodeAiling(node=node, host=hub.names[node], reason=self._ailing[node])
        return None

    def _take_readings(self) -> dict[int, NodeReading]:
        """By node."""
        asked, self._asked, readings = self._asked, {}, {}
        for node, host in self._setting.hub.hosts.copy().items():
            if (answer := asked.get(host)) and answer._is_ready() and not answer.exception():
                if (reading := answer.get()) is None:
                    self._without_gpus.add(host)
                    continue
                readings[node] = reading
                if reading.ailing:
                    self._ailing[node] = reading.ailing
        return readings

    def _publish(self, readings: dict[int, NodeReading], generation: Generation) -> None:
        if not readings:
            return
        names, members = self._setting.hub.names, {*generation.members}
        nodes = {
            names[node]: {name: value for name, value in vars(reading).items() if name != "ailing"}
            for node, reading in sorted(readings.items())
        }
        with contextlib.suppress(OSError):
            content = {"time": clock.now(), "nodes": nodes}
            write_json(self._setting.rundir.health, content, durable=False)
        training = [vars(reading) for node, reading in readings.items() if node in members]
        generation.log_health(
            {
                f"gpu/{tag}": combine(known)
                for tag, (name, combine) in _CURVES.items()
                if (known := [values[name] for values in training if values[name] is not None])
            }
        )
