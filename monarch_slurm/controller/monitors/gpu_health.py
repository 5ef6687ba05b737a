"""Collects the nodes' sensor readings, and tells of hardware that begins to fail."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable
from statistics import fmean

from monarch_slurm.actor import Future, run_on_hosts
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.controller.generation import Generation
from monarch_slurm.node import service
from monarch_slurm.node.sensors import NodeReading
from monarch_slurm.rundir import clock, events, write_json

_ANSWER_SECONDS = 2
_MISSES = 10
"""A host that has no reading so many times in a row has no GPUs."""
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


class GpuHealthMonitor:
    def __init__(self, setting: ControllerContext) -> None:
        self._setting = setting
        self._period = setting.stored.recipe.cluster.telemetry_seconds
        self._asked: dict[int, Future[NodeReading | None]] = {}
        self._asked_at = -math.inf
        self._misses: Counter[int] = Counter()
        self._is_collecting = False
        self._ailing: dict[int, str] = {}
        self._told: set[int] = set()

    def next_event(self, generation: Generation) -> events.NodeAiling | None:
        if self._period is None:
            return None
        hub, age = self._setting.hub, time.monotonic() - self._asked_at
        if not self._is_collecting and age > self._period and generation.is_working:
            hosts = {host for host in hub.hosts.copy().values() if self._misses[host] < _MISSES}
            hosts -= self._asked.keys()
            self._asked |= run_on_hosts(hosts, service.sensors)
            self._asked_at, self._is_collecting = time.monotonic(), True
        elif self._is_collecting and (
            age > _ANSWER_SECONDS or all(answer.done() for answer in self._asked.values())
        ):
            self._is_collecting = False
            self._publish(self._take_readings(), generation)
        for node in self._ailing.keys() - self._told:
            self._told.add(node)
            return events.NodeAiling(node=node, host=hub.names[node], reason=self._ailing[node])
        return None

    def _take_readings(self) -> dict[int, NodeReading]:
        """By node. A late answer counts in the next round: a failing GPU is often slow to read."""
        readings = {}
        for node, host in self._setting.hub.hosts.copy().items():
            if (answer := self._asked.get(host)) and answer.done():
                del self._asked[host]
                reading = None if answer.exception() else answer.get()
                self._misses[host] = 0 if reading else self._misses[host] + 1
                if reading:
                    readings[node] = reading
                    self._ailing |= {node: reading.ailing} if reading.ailing else {}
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
