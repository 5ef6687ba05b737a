"""What an agent answers about its node: placements to workers, and health to the controller."""

import logging
import re
import threading
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

from monarch_slurm.actor import ActorError, current_runtime, run_on_host
from monarch_slurm.errors import InputError
from monarch_slurm.node.health_check import quick_check
from monarch_slurm.node.placement import Placement, Placer, bind
from monarch_slurm.node.sensors import NodeReading, Sensors
from monarch_slurm.node.versions import read_versions
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.telemetry import open_smi

logger = logging.getLogger(__name__)

NodeDescription: TypeAlias = dict[str, Any]

_TUNING = re.compile(
    r"([NR]CCL|GLOO|HSA|HIP|ROCR|ROCM|CUDA|GPU|FI|UCX|OMP|MKL|MIOPEN|TRITON|(PY)?TORCH\w*)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY$")


class NodeService:
    """What an agent knows about its node. It outlives controllers, so nothing is measured twice."""

    current: ClassVar["NodeService"]
    """The agent sets this. Remote calls of the functions below are answered from it."""

    def __init__(self, recipe: Recipe, worker_environment: Mapping[str, str]) -> None:
        self.placer = Placer(recipe)
        self._recipe = recipe
        self._environment = worker_environment
        self._sensor_lock = threading.Lock()
        self._reading: NodeReading | None = None
        self._sensors_have_failed = False

    @cached_property
    def problem(self) -> str | None:
        """Why the node failed the quick check, or None if it passed or the check is off."""
        is_wanted = self._recipe.cluster.quick_check
        return quick_check(self._recipe, self._environment) if is_wanted else None

    def read_sensors(self) -> NodeReading | None:
        """Returns None if the node has no GPUs, or they cannot be read. It never raises."""
        # A read can block while a GPU resets. Later calls get the last reading, and do not pile up.
        if self._sensor_lock.acquire(blocking=False):
            try:
                self._reading = self._sensors.read() if self._sensors else None
            except Exception as error:  # a malformed driver file must not crash the agent
                if not self._sensors_have_failed:
                    logger.warning("Cannot read the GPUs' sensors: %r", error)
                self._sensors_have_failed = True
                return None
            finally:
                self._sensor_lock.release()
        return self._reading

    def describe(self) -> NodeDescription:
        return {
            "versions": read_versions(self._recipe),
            "seats": [*map(asdict, self.placer.latest)],
            "environment": {
                name: value
                for name, value in sorted(self._environment.items())
                if _TUNING.fullmatch(name) and not _SECRET.search(name)
            },
        }

    @cached_property
    def _sensors(self) -> Sensors | None:
        sysfs = Path(self._recipe.cluster.sysfs)
        addresses = [gpu.pci for gpu in self.placer.visible_gpus() if gpu.pci]
        if not addresses:
            return None
        # amdsmi knows only this machine's own /sys.
        return Sensors(sysfs, addresses, open_smi() if sysfs == Path("/sys") else None)


def check() -> str | None:
    """Runs in an agent, and returns why its node is unfit to train, or None."""
    return NodeService.current.problem


def sensors() -> NodeReading | None:
    """Runs in an agent, and reads its node's GPU sensors."""
    return NodeService.current.read_sensors()


def describe() -> NodeDescription:
    """Runs in an agent, and returns its workers' versions, placements and tuning variables."""
    return NodeService.current.describe()


def _placement(count: int, layout: ParallelDims | None, gpus: int, slot: int) -> Placement:
    return NodeService.current.placer.plan(count, layout, gpus)[slot]


def bind_worker(count: int, layout: ParallelDims | None, gpus: int, slot: int) -> Placement:
    """Asks the agent where this worker, number `slot` of `count`, is to run, and binds it there."""
    try:
        placement = run_on_host(current_runtime().host, _placement, count, layout, gpus, slot).get()
    except ActorError as error:
        if isinstance(error.exception, InputError):
            raise error.exception from None
        raise
    if placement.warning:
        print(f"Warning: {placement.warning}")
    bind(placement)
    return placement
