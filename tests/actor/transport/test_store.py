import os
from collections import Counter

from monarch_slurm.actor import dropped_messages
from monarch_slurm.actor.transport.store import MAX_FRAME_BYTES, Signer

KEY = b"k" * 32


def test_a_message_beyond_the_stores_limit_arrives_whole():
    body = os.urandom(2 * MAX_FRAME_BYTES + 1)
    receiver = Signer(KEY, 1)
    assert [receiver.open(frame) for frame in Signer(KEY, 0).seal(1, body)] == [
        None,
        None,
        (0, body),
    ]


def test_only_genuine_frames_pass_and_each_only_once():
    before = Counter(dropped_messages())
    sender, receiver = Signer(KEY, 0), Signer(KEY, 1)
    [genuine] = sender.seal(1, b"hello")
    forged = [b"", os.urandom(99), *Signer(b"x" * 32, 0).seal(1, b"hello"), genuine[:-1] + b"!"]
    assert [receiver.open(frame) for frame in [*forged, *sender.seal(2, b"hello")]] == [None] * 5
    assert receiver.open(genuine) == (0, b"hello")
    assert receiver.open(genuine) is None
    assert Counter(dropped_messages()) - before == {
        "bad signature": 4,
        "wrong recipient": 1,
        "out of sequence": 1,
    }
