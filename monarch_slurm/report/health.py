"""The latest readings of the nodes' GPUs, as the controller leaves them in health.json."""

import math
from dataclasses import dataclass, fields

from monarch_slurm.rundir import RunDir, read_json


@dataclass(frozen=True)
class NodeHealth:
    """Percentages are means over the node's GPUs, the temperature the highest, the rest sums."""

    utilization: float | None = None
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    memory_activity: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    correctable_errors: float | None = None
    uncorrectable_errors: float | None = None
    xgmi_errors: float | None = None

    @property
    def errors(self) -> dict[str, float]:
        """Those that have occurred, the gravest first."""
        counts = {
            "uncorrectable": self.uncorrectable_errors,
            "XGMI": self.xgmi_errors,
            "correctable": self.correctable_errors,
        }
        return {kind: count for kind, count in counts.items() if count}


@dataclass(frozen=True)
class GpuHealth:
    time: float
    nodes: dict[str, NodeHealth]

    def by_concern(self) -> list[str]:
        """The hosts: first those with errors, then the hottest."""

        def concern(host: str) -> list[float]:
            node = self.nodes[host]
            figures = [node.uncorrectable_errors, node.xgmi_errors, node.correctable_errors]
            return [-(figure or 0) for figure in (*figures, node.temperature_celsius)]

        return sorted(self.nodes, key=concern)


def read_health(rundir: RunDir) -> GpuHealth | None:
    names = [item.name for item in fields(NodeHealth)]
    try:
        content = read_json(rundir.health)
        nodes = {
            host: NodeHealth(*(_number(values.get(name)) for name in names))
            for host, values in content["nodes"].items()
        }
        return GpuHealth(float(content["time"]), nodes) if nodes else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
