"""Every stop() completes, whatever the actor is doing."""

import asyncio
import contextlib
import ctypes
import os
import signal
import threading
import time

import psutil
import pytest

from monarch_slurm.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    context,
    endpoint,
    this_host,
    this_proc,
)
from monarch_slurm.actor.host import relay
from monarch_slurm.actor.host.process import Child
from tests.actor.actors import Notebook
from tests.support.runs import wait_until


class Busy(Actor):
    """Says when it has begun a piece of work, and when it has cleaned up."""

    def __init__(self, port, in_constructor=None, in_cleanup=None):
        self.port, self.in_cleanup = port, in_cleanup
        if in_constructor:
            port.send(os.getpid())
            in_constructor()

    @endpoint
    def work(self, function):
        self.port.send(os.getpid())
        function()

    def __cleanup__(self, exc):
        self.port.send("cleaned up")
        if self.in_cleanup:
            self.in_cleanup()


class AsyncBusy(Actor):
    def __init__(self, port):
        self.port = port

    @endpoint
    async def work(self, function):
        self.port.send(os.getpid())
        await function()

    @concurrent_endpoint
    async def work_beside(self, function):
        self.port.send(os.getpid())
        await function()

    async def __cleanup__(self, exc):
        self.port.send("cleaned up")


def spin():
    while True:
        time.sleep(0.001)


def block():
    threading.Event().wait()


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def suspend():
    os.kill(os.getpid(), signal.SIGSTOP)


def stop_itself_and_block():
    context().actor_instance.stop()
    block()


async def await_for_ever():
    await asyncio.Event().wait()


async def await_a_blocked_thread():
    await asyncio.to_thread(block)


async def ignore_cancellation():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


@pytest.fixture
def new_procs():
    started = []

    def start(**options):
        started.append(this_host().spawn_procs(**options))
        return started[-1]

    yield start
    for procs in started:
        procs.kill().get(30)


def keep_busy(procs, cls, method, function):
    """Returns the actor, its unanswered call and its channel, once the work has begun."""
    port, heard = Channel.open()
    actor = procs.spawn("busy", cls, port)
    call = getattr(actor, method).call_one(function)
    heard.recv().get(60)
    return actor, call, heard


@pytest.mark.slow
def test_an_actor_that_can_be_interrupted_cleans_up_and_leaves_its_process_usable(
    new_procs, faults
):
    procs = new_procs()
    cases = [
        keep_busy(procs, Busy, "work", spin),
        keep_busy(procs, AsyncBusy, "work", await_for_ever),
        keep_busy(procs, AsyncBusy, "work", await_a_blocked_thread),
        keep_busy(procs, AsyncBusy, "work", spin),
        keep_busy(procs, AsyncBusy, "work_beside", spin),
    ]
    stopping = [actor.stop(timeout=0.2) for actor, _, _ in cases]
    for stop, (_, call, heard) in zip(stopping, cases, strict=True):
        stop.get(30)
        assert isinstance(call.exception(30), SupervisionError)
        assert heard.recv().get(30) == "cleaned up"
    on_main_thread = lambda _: threading.current_thread() is threading.main_thread()  # noqa: E731
    assert procs.spawn("next", Notebook).run.call_one(on_main_thread).get(30)
    assert faults.empty()


@pytest.mark.slow
def test_a_blocked_actor_counts_as_stopped_and_its_own_meshes_stop(new_procs, faults):
    procs = new_procs()
    port, heard = Channel.open()

    def spawn_and_block():
        this_proc().spawn("owned", Busy, port).initialized.get()
        block()

    cases = [
        keep_busy(procs, Busy, "work", spawn_and_block),
        keep_busy(procs, Busy, "work", stop_itself_and_block),
        keep_busy(procs, AsyncBusy, "work", block),
        keep_busy(procs, AsyncBusy, "work_beside", ignore_cancellation),
    ]
    unbuilt = procs.spawn("unbuilt", Busy, Channel.open()[0], in_constructor=block)
    untidy = procs.spawn("untidy", Busy, Channel.open()[0], in_cleanup=block)
    unstarted = new_procs(bootstrap=block).spawn("unstarted", Notebook)
    actors = [unbuilt, untidy, unstarted, *(actor for actor, _, _ in cases)]
    for stop in [actor.stop(timeout=1) for actor in actors]:
        stop.get(30)
    assert all(isinstance(call.exception(30), SupervisionError) for _, call, _ in cases)
    assert heard.recv().get(30) == "cleaned up"
    assert faults.empty()


@pytest.mark.slow
def test_a_stop_completes_although_the_process_cannot_answer(new_procs, faults, monkeypatch):
    monkeypatch.setattr(relay, "_SILENCE_SECONDS", 0.5)
    procs = new_procs()
    neighbor = procs.spawn("neighbor", Notebook)
    pid = neighbor.run.call_one(lambda _: os.getpid()).get(60)
    cases = [
        keep_busy(new_procs(), Busy, "work", hold_the_gil),
        keep_busy(procs, Busy, "work", lambda: (suspend(), spin())),
    ]
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED, 30)
    for actor, call, _ in cases:
        actor.stop(timeout=0.2).get(30)
        assert isinstance(call.exception(30), SupervisionError)
    os.kill(pid, signal.SIGCONT)
    assert cases[1][2].recv().get(30) == "cleaned up"
    assert neighbor.notes_taken.call_one().get(30) == [None]
    assert faults.empty()


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "naps"), [(2, [0.2] * 16), (None, [1])])
def test_an_actor_that_makes_progress_handles_its_whole_queue(new_procs, timeout, naps):
    actor = new_procs().spawn("notebook", Notebook)
    actor.initialized.get(60)
    calls = [actor.run.call_one(lambda _, nap=nap: time.sleep(nap) or nap) for nap in naps]
    actor.stop(timeout=timeout).get(30)
    assert [call.get(30) for call in calls] == naps


@pytest.mark.slow
def test_an_import_is_never_interrupted(new_procs, tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    code = f"import os, time\nwhile not os.path.exists({str(gate)!r}):\n    time.sleep(0.01)\n"
    (tmp_path / "slow_module.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    procs = new_procs()
    actor, _, heard = keep_busy(procs, Busy, "work", lambda: (__import__("slow_module"), spin()))
    actor.stop(timeout=0.2).get(30)
    gate.touch()
    assert heard.recv().get(30) == "cleaned up"
    has_it = lambda _: "slow_module" in __import__("sys").modules  # noqa: E731
    assert procs.spawn("next", Notebook).run.call_one(has_it).get(30)


@pytest.mark.slow
def test_stopping_hosts_ends_every_process_with_the_default_limits(new_procs, faults):
    port, heard = Channel.open()
    shared = new_procs()
    shared.spawn("older", Busy, port).initialized.get(60)
    keep_busy(shared, Busy, "work", block)
    pids = []
    for function in (hold_the_gil, suspend):
        actor = new_procs().spawn("busy", Busy, port)
        actor.work.broadcast(function)
        pids.append(heard.recv().get(60))
    alone = keep_busy(this_proc(), Busy, "work", spin)[0].stop()
    this_host().stop().get(60)
    alone.get(60)
    assert not any(map(psutil.pid_exists, pids))
    assert heard.recv().get(30) == "cleaned up"
    assert faults.empty()


@pytest.mark.slow
def test_a_stop_completes_although_the_process_cannot_be_killed(new_procs, monkeypatch):
    procs = new_procs()
    keep_busy(procs, Busy, "work", block)
    with monkeypatch.context() as patch:
        patch.setattr(relay, "STOP_SECONDS", 0.1)
        patch.setattr(relay, "_SILENCE_SECONDS", 0.1)
        patch.setattr(Child, "kill", lambda self: None)  # as in an uninterruptible system call
        procs.stop().get(30)


def test_a_stopping_proc_keeps_an_actor_for_as_long_as_its_owner_has_messages(new_procs):
    procs = new_procs()
    owner = procs.spawn("owner", Notebook)
    spawn = lambda self: self.note(this_proc().spawn("owned", Notebook, "here"))  # noqa: E731
    owner.run.call_one(spawn).get(60)
    owner.run.broadcast(lambda _: time.sleep(0.3))
    last = owner.run.call_one(lambda self: self.notes[-1].notes_taken.call_one().get())
    procs.stop().get(30)
    assert last.get(30) == ["here"]


@pytest.mark.parametrize("timeout", [-1, float("inf"), float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    actor = this_proc().spawn("notebook", Notebook)
    with pytest.raises(ValueError, match="timeout must be"):
        actor.stop(timeout=timeout)
    actor.stop().get(30)
