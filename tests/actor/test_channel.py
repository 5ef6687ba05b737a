"""Back-pressure: a sender waits for a receiver that is far behind."""

import asyncio
import threading

import pytest

from monarch_slurm.actor import ActorError, Channel, channel, this_host, this_proc
from tests.actor.actors import AsyncNotebook, Notebook
from tests.support.runs import wait_until


@pytest.mark.parametrize(
    ("value", "room"), [(1, 9 * 8192), (bytes(100_000), 9 * 16)], ids=["small", "large"]
)
@pytest.mark.slow
def test_a_sender_waits_for_a_busy_actor_and_loses_nothing(value, room):
    procs = this_host().spawn_procs()
    actor = procs.spawn("busy", Notebook)
    gate = actor.run.call_one(lambda self: self.open_gate()).get(30)
    actor.run.broadcast(lambda self: self.gate.recv().get())
    sent = []

    def flood():
        for _ in range(room + 100):
            sent.append(actor.slice().note.broadcast(value))

    sender = threading.Thread(target=flood)
    sender.start()
    wait_until(lambda: len(sent) >= room - 2, 120)
    sender.join(0.5)
    assert len(sent) <= room
    gate.send(None)
    sender.join(120)
    assert actor.run.call_one(lambda self: len(self.notes)).get(120) == 1 + room + 100
    procs.stop().get(30)


@pytest.mark.slow
def test_a_channel_that_nobody_reads_ends_in_an_error():
    def flood(_):
        channel.PATIENCE_SECONDS = 0.5
        for _ in range(1000):
            port.send(bytes(100_000))

    port, receiver = Channel.open()
    procs = this_host().spawn_procs()
    with pytest.raises(ActorError, match="queue of a channel has been full"):
        procs.spawn("chatty", Notebook).run.call_one(flood).get(60)
    assert len(receiver._inbox.answers) == 9 * 16
    procs.stop().get(30)


@pytest.mark.slow
def test_unfinished_concurrent_calls_hold_their_sender_back(monkeypatch):
    monkeypatch.setattr(channel, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(channel, "MESSAGES_PER_MARKER", 64)
    actor = this_proc().spawn("slow", AsyncNotebook)
    with pytest.raises(TimeoutError, match="has been full"):
        for _ in range(2000):
            actor.run_beside.broadcast(lambda _: asyncio.Event().wait())
    actor.stop().get(30)
