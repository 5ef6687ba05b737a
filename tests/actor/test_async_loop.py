import asyncio

import pytest

from monarch_slurm.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    endpoint,
    this_host,
    this_proc,
)
from tests.actor.actors import AsyncNotebook


def test_an_await_in_a_plain_endpoint_admits_no_other_message():
    async def in_two_parts(self):
        self.notes.append("begun")
        await asyncio.sleep(0.05)
        self.notes.append("ended")

    async def main():
        async with this_host().spawn_procs({"gpus": 2}) as procs:
            actors = procs.spawn("a", AsyncNotebook)
            await asyncio.gather(actors.run.call(in_two_parts), actors.run.call(in_two_parts))
            return (await actors.run.call(lambda self: self.notes).as_asyncio()).values()

    assert asyncio.run(main()) == [["begun", "ended"] * 2] * 2


def test_a_concurrent_endpoint_frees_the_mailbox():
    actor = this_proc().spawn("a", AsyncNotebook)
    actor.run.broadcast(lambda self: setattr(self, "event", asyncio.Event()))
    waiting = actor.run_beside.call_one(lambda self: self.event.wait())
    with pytest.raises(TimeoutError):
        waiting.get(0.05)
    actor.run.broadcast(lambda self: self.event.set())
    assert waiting.get(30) is True
    assert actor.run_beside.call_one(lambda _: actor.run.call_one(lambda _: 4)).get(30) == 4


def test_a_stop_cancels_concurrent_bodies_before_the_cleanup(faults):
    port, story = Channel.open()

    class Tidy(Actor):
        @concurrent_endpoint
        async def linger(self):
            try:
                port.send("began")
                await asyncio.Event().wait()
            finally:
                port.send("cancelled")

        async def __cleanup__(self, exc):
            port.send(f"cleaned after {exc}")

    actor = this_proc().spawn("a", Tidy)
    pending = actor.linger.call_one()
    actor.stop().get(30)
    assert [story.recv().get(0) for _ in range(3)] == ["began", "cancelled", "cleaned after None"]
    assert isinstance(pending.exception(30), SupervisionError)
    assert faults.empty()


def test_a_cancelled_wait_loses_no_value_and_blocking_a_loop_warns():
    async def main():
        port, receiver = Channel.open()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiver.recv(), 0.01)
        with pytest.warns(UserWarning, match="blocks"), pytest.raises(TimeoutError):
            receiver.recv().get(0)
        asyncio.get_running_loop().call_later(0.01, port.send, 1)
        return await receiver.recv()

    assert asyncio.run(main()) == 1


def test_classes_that_cannot_work_are_refused():
    class Mixed(AsyncNotebook):
        @endpoint
        def plain(self): ...

    class SyncCleanup(AsyncNotebook):
        def __cleanup__(self, exc): ...

    class Clashing(Actor):
        @endpoint
        def size(self): ...

    for cls, words in ((Mixed, "mixes"), (SyncCleanup, "mixes"), (Clashing, "Rename")):
        with pytest.raises(ValueError, match=words):
            this_proc().spawn("a", cls)
    with pytest.raises(ValueError, match="async def"):
        concurrent_endpoint(lambda self: None)
