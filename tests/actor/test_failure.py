"""What an ActorError carries to the caller."""

import pickle
import threading

from monarch_slurm.actor import ActorError, tag_exception


def test_tags_arrive_although_the_exception_cannot_be_pickled():
    cause, error = ValueError("inner"), KeyError(threading.Lock())
    tag_exception(cause, step=3, phase="forward")
    tag_exception(error, phase="save")
    error.__cause__, cause.__context__ = cause, error

    arrived = pickle.loads(pickle.dumps(ActorError(error)))

    assert type(arrived.exception) is RuntimeError
    assert arrived.tags == {"step": 3, "phase": "save"}
