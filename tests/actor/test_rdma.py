"""Handles to another process's memory."""

import pytest
import torch

from monarch_slurm.actor import current_runtime, this_host
from monarch_slurm.rdma import RDMAAction, RDMABuffer
from tests.actor.actors import Notebook


@pytest.mark.slow
def test_a_handle_reads_and_writes_live_memory_while_its_owner_is_busy():
    procs = this_host().spawn_procs()
    owner = procs.spawn("owner", Notebook, torch.arange(1_000_000.0))
    handle, gate = owner.run.call_one(lambda s: (RDMABuffer(s.notes[0]), s.open_gate())).get(120)
    owner.run.broadcast(lambda self: self.gate.recv().get())
    seen = torch.zeros(1_000_001)
    RDMAAction().write_remote(handle, -torch.ones(2)).read_remote(seen, handle).submit().get(30)
    assert (handle.size(), seen[:3].tolist(), seen[-2:].tolist()) == (
        4_000_000,
        [-1, -1, 2],
        [999_999, 0],
    )
    gate.send(None)
    assert owner.run.call_one(lambda self: self.notes[0][0].item()).get(30) == -1
    for misuse in (
        lambda: handle.read_into(torch.zeros(5)),
        lambda: handle.write_from(seen),
        lambda: RDMABuffer(torch.zeros(2, 2)),
        lambda: RDMABuffer(memoryview(b"")),
    ):
        with pytest.raises(ValueError):
            misuse()
    handle.drop().get(30)
    with pytest.raises(RuntimeError, match="dropped"):
        handle.read_into(seen).get(30)
    procs.stop().get(30)
    with pytest.raises(ConnectionError, match="gone"):
        handle.read_into(seen).get(30)


def test_an_open_connection_ends_with_the_key_that_it_was_made_with(monkeypatch):
    runtime, seen = current_runtime(), memoryview(bytearray(3))
    (old := RDMABuffer(memoryview(b"old"))).read_into(seen).get(30)
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "key", b"the next controller's key")
        new = RDMABuffer(memoryview(b"new"))
    new._server_address = old._server_address  # to which a connection with the old key is open
    with pytest.raises(ConnectionError):
        new.read_into(seen).get(30)
    assert seen == b"old"
