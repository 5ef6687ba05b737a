"""Connections that serve several requests."""

import os
import socket
import threading

import pytest

from monarch_slurm.actor.transport import (
    LOOPBACK,
    AuthenticatedServer,
    ConnectionPool,
    Route,
    serve_requests,
)

KEY = b"key"


@pytest.fixture
def echo():
    """Gives a function that asks a server, which echoes all but `-`, and that server's sockets."""
    accepted, pool = [], ConnectionPool()

    def serve(connection):
        accepted.append(connection)
        serve_requests(connection, 1, lambda asked: asked == b"-" or connection.sendall(asked))

    def ask(request, timeout=30, key=KEY):
        with pool.request(Route(server.server_address), key, request, timeout) as (_, answer):
            return answer

    server = AuthenticatedServer(LOOPBACK, KEY, serve)
    yield ask, accepted
    server.close()
    pool._forget()


def test_one_connection_serves_many_requests_and_is_replaced_once_closed(echo):
    ask, accepted = echo
    assert [ask(b"a"), ask(b"b"), len(accepted)] == [b"a", b"b", 1]
    accepted[0].shutdown(socket.SHUT_RDWR)
    assert [ask(b"c"), len(accepted)] == [b"c", 2]


def test_a_connection_is_not_used_again_after_a_silence(echo):
    ask, accepted = echo
    ask(b"a")
    with pytest.raises(TimeoutError):
        ask(b"-", timeout=0.05)
    assert [ask(b"b"), len(accepted)] == [b"b", 2]


def test_a_connection_is_not_lent_to_the_holder_of_another_key(echo):
    ask, _ = echo
    ask(b"a")
    with pytest.raises(ConnectionError):
        ask(b"b", key=b"another")


def test_a_server_with_too_many_idle_connections_keeps_no_more(echo, monkeypatch):
    monkeypatch.setattr(f"{ConnectionPool.__module__}._idle_slots", threading.Semaphore(0))
    ask, accepted = echo
    assert [ask(b"a"), ask(b"b"), len(accepted)] == [b"a", b"b", 2]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_child_makes_its_own_connection_and_leaves_its_parents_open(echo):
    ask, accepted = echo
    ask(b"a")
    if not (child := os.fork()):
        try:
            ask(b"b")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert len(accepted) == 2
    assert [ask(b"c"), len(accepted)] == [b"c", 2]
