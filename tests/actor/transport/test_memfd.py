import errno
import os

import pytest

from monarch_slurm.actor.transport.serialization import memfd_create
from tests.support.runs import REPOSITORY


def test_a_python_without_os_memfd_create_gets_a_file_that_children_do_not_inherit(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memfd_create("example"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:example (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_failure_raises_with_its_errno():
    with pytest.raises(OSError) as raised:
        memfd_create("x" * 300)
    assert raised.value.errno == errno.EINVAL


def test_nothing_else_calls_the_function_that_a_python_may_lack():
    sources = (REPOSITORY / "monarch_slurm").rglob("*.py")
    assert [path for path in sources if "os.memfd_create(" in path.read_text()] == []
