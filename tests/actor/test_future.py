"""Waiting for a future without taking its outcome."""

import threading

import pytest

from monarch_slurm.actor import Channel, run_in_background


def test_wait_says_whether_the_outcome_has_arrived_and_does_not_raise_it():
    gate = threading.Event()
    future = run_in_background(lambda: gate.wait() and 1 / 0)
    assert not future.done()
    assert not any(future.wait(seconds) for seconds in (-1, 0, 1e-6, 0.01))

    gate.set()

    assert future.wait() and future.done()
    with pytest.raises(ZeroDivisionError):
        future.get()


def test_waiting_for_a_value_that_has_not_been_sent_loses_none():
    port, receiver = Channel.open()
    assert not receiver.recv().wait(0.01)
    port.send("first")
    port.send("second")

    first = receiver.recv()

    assert first.done()
    assert (receiver.recv().get(30), first.get()) == ("second", "first")
