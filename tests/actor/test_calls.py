import os
import signal
import threading

import psutil
import pytest

from monarch_slurm.actor import (
    Actor,
    ActorError,
    Channel,
    SupervisionError,
    current_rank,
    endpoint,
    this_host,
)


class Notebook(Actor):
    def __init__(self, first):
        self.notes = [first]

    @endpoint
    def note(self, value):
        self.notes.append(value)

    @endpoint
    def run(self, function):
        return function(self)

    def unmarked(self):
        pass


def test_each_actor_answers_in_its_place(procs):
    actors = procs.spawn("notebook", Notebook, 0)
    places = actors.run.call(lambda _: dict(current_rank())).get(30)
    assert places.item(replicas=1, gpus=0) == {"replicas": 1, "gpus": 0}
    assert [dict(point) for point, _ in places] == list(places.values())
    assert len(set(actors.run.call(lambda _: os.getpid()).get(30).values())) == 4


def test_messages_keep_their_order_across_verbs_slices_and_sizes(procs):
    actors = procs.spawn("notebook", Notebook, "first")
    one = actors.slice(replicas=1, gpus=1)
    big = os.urandom(3_000_000)
    actors.note.broadcast(big)
    for number in range(300):
        (actors.note.broadcast, one.note.call_one, actors.note.call)[number % 3](number)
    assert one.run.call_one(lambda self: self.notes).get(30) == ["first", big, *range(300)]


def test_an_exception_comes_back_and_the_actor_lives_on(procs):
    actors = procs.spawn("notebook", Notebook, 0)
    with pytest.raises(ActorError, match=r"(?s)rank 2, host .*ZeroDivisionError") as caught:
        actors.run.call(lambda _: 1 / (current_rank().rank < 2)).get(30)
    assert isinstance(caught.value.exception, ZeroDivisionError)
    assert list(actors.run.call(lambda self: self.notes).get(30).values()) == [[0]] * 4


def test_a_death_ends_the_wait_at_once_and_reaches_the_owner(procs, faults):
    actors = procs.spawn("notebook", Notebook, 0)
    pid = actors.run.call(lambda _: os.getpid()).get(30).get(3)
    stuck = actors.run.call(lambda _: threading.Event().wait())
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(SupervisionError, match="killed by SIGKILL"):
        stuck.get(30)
    assert "crashed_ranks=[3]" in str(faults.get(timeout=30))
    with pytest.raises(SupervisionError):
        actors.slice(replicas=1, gpus=1).note.call_one(1).get(30)


def test_an_exception_with_nobody_to_tell_fails_the_actor(procs, faults):
    actors = procs.spawn("notebook", Notebook, 0)
    actors.slice(replicas=0, gpus=1).run.broadcast(lambda _: 1 / 0)
    assert "ZeroDivisionError" in faults.get(timeout=30).report()
    with pytest.raises(SupervisionError):
        actors.note.call(1).get(30)
    assert len(actors.slice(replicas=1).note.call(1).get(30)) == 2


def test_misuse_is_refused_at_the_caller(procs):
    actors = procs.spawn("notebook", Notebook, 0)
    for error, misuse in [
        (TypeError, lambda: actors.note.call()),
        (TypeError, lambda: procs.spawn("notebook", Notebook)),
        (TypeError, lambda: actors.slice(hosts=0)),
        (IndexError, lambda: actors.slice(gpus=2)),
        (ValueError, lambda: actors.note.call_one(1)),
        (ValueError, lambda: procs.spawn("list", list)),
        (ValueError, lambda: procs.slice(gpus=0).stop()),
        (RuntimeError, lambda: actors.unmarked),
    ]:
        with pytest.raises(error):
            misuse()


def test_a_port_carries_values_from_any_actor(procs):
    port, receiver = Channel.open()
    procs.spawn("notebook", Notebook, 0).run.broadcast(lambda _: port.send(current_rank().rank))
    assert sorted(receiver.recv().get(30) for _ in range(4)) == [0, 1, 2, 3]


def test_stopping_ends_the_processes_and_is_no_failure(faults):
    procs = this_host().spawn_procs()
    pid = procs.spawn("notebook", Notebook, 0).run.call_one(lambda _: os.getpid()).get(30)
    procs.stop().get(30)
    assert not psutil.pid_exists(pid)
    assert faults.empty()
