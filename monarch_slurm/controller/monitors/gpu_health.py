"""Collects the readings of the GPUs' sensors, and reports hardware that begins to fail."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable
from statistics import fmean

from monarch_slurm.actor import Future
from monarch_slurm.controller.context import ControllerContext, GenerationView
from monarch_slurm.controller.metrics_log import MetricsLog
from monarch_slurm.node import service
from monarch_slurm.node.sensors import NodeReading
from monarch_slurm.rundir import events, write_json

_ANSWER_SECONDS = 2
_MISSES = 10
"""After this many polls in a row without a reading, a host is taken to have no GPUs."""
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
    """Asks every agent for its sensors now and then, for `status` and for TensorBoard."""

    def __init__(self, context: ControllerContext) -> None:
        self._context, self._hub = context, context.pool.hub
        self._asked: dict[int, Future[NodeReading | None]] = {}
        self._asked_at = -math.inf
        self._misses: Counter[int] = Counter()
        self._is_collecting = False
        self._degraded: dict[int, str] = {}
        self._reported: set[int] = set()

    def poll(self, view: GenerationView, log: MetricsLog) -> events.NodeAiling | None:
        period, now = self._context.recipe.cluster.telemetry_seconds, self._context.clock.now()
        if period is None:
            return None
        if self._is_collecting:
            have_all_answered = all(answer.done() for answer in self._asked.values())
            if have_all_answered or now - self._asked_at > _ANSWER_SECONDS:
                self._is_collecting = False
                self._publish(self._take_readings(), view, log)
        elif now - self._asked_at > period and view.is_working:
            hosts = {h for h in self._hub.hosts.copy().values() if self._misses[h] < _MISSES}
            unasked = hosts - self._asked.keys()
            self._asked |= self._context.pool.ask_agents(unasked, service.sensors)
            self._asked_at, self._is_collecting = now, True
        for node in self._degraded.keys() - self._reported:
            self._reported.add(node)
            host, reason = view.host_names[node], self._degraded[node]
            return events.NodeAiling(node=node, host=host, reason=reason)
        return None

    def _take_readings(self) -> dict[int, NodeReading]:
        """Collect the answers. Late ones count next round, as a failing GPU is often slow."""
        readings = {}
        for node, host in self._hub.hosts.copy().items():
            if (answer := self._asked.get(host)) and answer.done():
                del self._asked[host]
                reading = None if answer.exception() else answer.get()
                self._misses[host] = 0 if reading else self._misses[host] + 1
                if reading:
                    readings[node] = reading
                    self._degraded |= {node: reading.degraded} if reading.degraded else {}
        return readings

    def _publish(
        self, by_node: dict[int, NodeReading], view: GenerationView, log: MetricsLog
    ) -> None:
        if not by_node:
            return
        nodes = {
            view.host_names[node]: {k: v for k, v in vars(reading).items() if k != "degraded"}
            for node, reading in sorted(by_node.items())
        }
        with contextlib.suppress(OSError):  # the next round writes it again
            content = {"time": self._context.clock.timestamp(), "nodes": nodes}
            write_json(view.rundir.health, content, durable=False)
        training = [vars(by_node[node]) for node in by_node.keys() & view.members]
        scalars = {}
        for tag, (name, combine) in _CURVES.items():
            if known := [values[name] for values in training if values[name] is not None]:
                scalars[f"gpu/{tag}"] = combine(known)
        log.add_latest(scalars)
