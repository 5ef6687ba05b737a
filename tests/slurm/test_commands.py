"""Reading Slurm's lists of hosts."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.errors import SlurmError
from monarch_slurm.slurm.commands import expand_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[08-10,3],m5", "n08 n09 n10 n3 m5"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize("text", ["n[1-999999999]", "n[1-999]x[1-999]", "n[1", "n[a]", "a,,b"])
def test_a_huge_or_broken_host_list_is_refused(text):
    with pytest.raises(SlurmError):
        expand_hosts(text)


@given(st.text("n019[]-, ", max_size=14))
def test_any_text_is_a_host_list_or_is_refused(text):
    with contextlib.suppress(SlurmError):
        assert not {*"[],"} & {*"".join(expand_hosts(text))}
