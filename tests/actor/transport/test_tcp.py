"""Blobs that travel between hosts."""

import pickle

import pytest

from monarch_slurm.actor.transport.serialization import pack, unpack
from monarch_slurm.actor.transport.tcp import BlobExchange


def test_a_blob_that_is_passed_on_before_it_has_arrived_is_whole():
    first, second, third = (BlobExchange("127.0.0.1", b"key") for _ in range(3))
    value = bytearray(b"x" * 30_000_000)
    blob = pack(pickle.PickleBuffer(value))
    arriving = second.fetch(1, first.server_address, first.offer(2, blob), blob.spans)
    assert (
        unpack(third.fetch(2, second.server_address, second.offer(3, arriving), blob.spans))
        == value
    )
    with pytest.raises(ConnectionError):
        unpack(third.fetch(2, second.server_address, 99, blob.spans))
