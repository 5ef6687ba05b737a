"""A transfer over several routes, some of which fail."""

import threading

import pytest

from monarch_slurm.actor.transport import PIECE_BYTES, Route, StripedTransfer, striping

MAIN, OTHER = Route(("main", 1)), Route(("other", 1))


@pytest.fixture(autouse=True)
def no_failures_yet(monkeypatch):
    monkeypatch.setattr(striping, "_failed_at", {})


def test_a_piece_whose_route_fails_last_is_moved_by_the_main_route():
    other_has_one, rest_is_moved, moved = threading.Event(), threading.Event(), []

    def move(route, offset, size):
        if route == MAIN:
            assert other_has_one.wait(30)
            moved.append((offset // PIECE_BYTES, size))
            if len(moved) == 2:
                rest_is_moved.set()
        elif size:
            other_has_one.set()
            rest_is_moved.wait(30)
            raise TimeoutError

    StripedTransfer(2 * PIECE_BYTES + 7, move).run(MAIN, [OTHER])
    assert sorted(moved) == [(0, PIECE_BYTES), (1, PIECE_BYTES), (2, 7)]


def test_a_failure_of_the_main_route_is_raised_only_once_the_others_have_stopped():
    other_has_one, ended = threading.Event(), []

    def move(route, offset, size):
        if route == MAIN:
            other_has_one.wait(30)
            raise ConnectionError
        if size:
            other_has_one.set()
            threading.Event().wait(0.1)
            ended.append(offset)

    transfer = StripedTransfer(100 * PIECE_BYTES, move)
    with pytest.raises(ConnectionError):
        transfer.run(MAIN, [OTHER])
    assert 1 <= len(ended) < 99
