"""The processes of replicas that live apart."""

from types import SimpleNamespace

import pytest
from torch.distributed import TCPStore

from monarch_slurm.actor import ActorError, HostMesh
from monarch_slurm.controller.monitors.failures import is_node_innocent
from monarch_slurm.controller.worker_pool import ReplicaPool
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.worker.protocol import Assignment
from tests.controller.fakes import FakeClock


@pytest.fixture
def replicas(monkeypatch):
    """Two replicas of one worker each, whose processes are never started."""
    monkeypatch.setattr(HostMesh, "__init__", lambda *_: None)
    monkeypatch.setattr(HostMesh, "spawn_procs", lambda *_, name: SimpleNamespace(kill=list))
    hub = SimpleNamespace(connection_info=SimpleNamespace(address="127.0.0.1"), hosts={0: 1, 1: 2})
    assignment = Assignment(
        layout=ParallelDims(2, 1),
        shares=2,
        device_type="cpu",
        workers_per_machine=1,
        store=("", 0),
        free_gpu_bytes=None,
    )
    return ReplicaPool(hub, FakeClock(), 1, assignment)


def test_torchs_dump_signal_reaches_neither_another_replica_nor_a_later_one(replicas):
    """torch writes the signal to the TCP store itself, below every prefix."""
    replicas.start_training([0, 1], set())
    first, other = replicas.in_order()
    replicas.keep_only([1], set())
    replicas.start_training([0, 1], set())
    later, _ = replicas.in_order()
    stores = [TCPStore(*replica.assignment.store) for replica in (first, other, later)]
    stores[0].set("exception_dump", "0")
    assert [store.check(["exception_dump"]) for store in stores] == [True, False, False]


@pytest.mark.parametrize(
    ("text", "node"),
    [("CUDA error: out of memory", None), ("ncclRemoteError", None), ("no GPU", 1)],
)
def test_a_replica_that_lacks_memory_or_a_peer_as_it_starts_blames_no_node(replicas, text, node):
    replicas.start_training([0, 1], set())
    replica = replicas.training.pop(1)
    error = ActorError(RuntimeError(text))
    replica.started = SimpleNamespace(done=lambda: True, exception=lambda: error)
    replicas.joining = {1: replica}
    assert [event.node for event in replicas.dismiss_failed_starts(600, is_node_innocent)] == [node]
