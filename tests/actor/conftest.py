from queue import SimpleQueue

import pytest

from monarch_slurm import actor


@pytest.fixture(autouse=True)
def faults(monkeypatch):
    """The failures that reach the top, which would otherwise end the test process."""
    received = SimpleQueue()
    monkeypatch.setattr(actor, "unhandled_fault_hook", received.put)
    return received


@pytest.fixture
def procs():
    mesh = actor.this_host().spawn_procs({"replicas": 2, "gpus": 2})
    yield mesh
    mesh.stop().get(30)
