"""Running plain functions on procs and hosts. The test's own process serves as both."""

import operator
from queue import Queue

import pytest

from monarch_slurm import actor
from tests.actor.actors import Notebook

heard = Queue()


def hear(value):
    heard.put(value)


def test_a_function_runs_on_a_proc_or_a_host():
    [proc], [host] = actor.this_proc().proc_ids, actor.this_host().host_ids

    assert actor.run_on_procs([proc], operator.add, 1, 2).get(30) == [3]
    assert actor.run_on_proc(proc, operator.add, 1, 2).get(30) == 3
    assert actor.run_on_host(host, operator.add, 1, 2).get(30) == 3
    assert actor.run_on_hosts([host], operator.add, 1, 2)[host].get(30) == 3
    actor.broadcast_to_hosts([host], hear, "news")
    assert heard.get(timeout=30) == "news"
    with pytest.raises(actor.ActorError, match=r"truediv\(\) failed on rank 0"):
        actor.run_on_host(host, operator.truediv, 1, 0).get(30)


def test_a_host_reduces_its_actors_replies_and_an_error_takes_their_place():
    notebook = actor.this_proc().spawn("notebook", Notebook)

    assert actor.procs_of(notebook).proc_ids == actor.this_proc().proc_ids
    assert actor.call_reduced(notebook.run, repr, lambda _: 7).get(30) == ["{0: 7}"]
    with pytest.raises(actor.ActorError, match="ZeroDivisionError"):
        actor.call_reduced(notebook.run, repr, lambda _: 1 / 0).get(30)
    notebook.stop().get(30)
