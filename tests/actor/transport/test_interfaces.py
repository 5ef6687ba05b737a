"""Which interfaces count as fast, and which of two hosts' belong together."""

from ipaddress import IPv4Interface

import pytest

from monarch_slurm.actor.transport import Interface, other_fast_interfaces, pair_interfaces


def interfaces(*lines):
    return [
        Interface(name, IPv4Interface(address), int(speed))
        for name, address, speed in map(str.split, lines)
    ]


HOST = interfaces(
    "lo 127.0.0.1/8 0",
    "eno1 10.0.0.1/24 1000",
    "ens1 10.1.0.1/24 100000",
    "ens2 10.2.0.1/24 100000",
    "ens2 10.2.1.1/24 100000",
    "ens3 8.8.4.1/24 100000",
    "hsn0 10.3.0.1/16 0",
    "hsn1 10.3.0.2/16 0",
)


@pytest.mark.parametrize(
    ("address", "names"),
    [("10.1.0.1", ["ens2"]), ("10.3.0.1", ["hsn1"]), ("127.0.0.1", []), ("10.9.9.9", [])],
)
def test_slow_and_public_interfaces_are_left_out_and_loopback_gets_none(address, names):
    assert [other.name for other in other_fast_interfaces(address, HOST)] == names


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        (["a 10.1.0.1/24", "b 10.2.0.1/24"], ["a 10.2.0.2/24", "b 10.1.0.2/24"], {"ab", "ba"}),
        (["a 10.0.0.1/16", "b 10.0.0.2/16"], ["b 10.0.1.2/16", "a 10.0.1.1/16"], {"aa", "bb"}),
        (["a 10.1.0.0/31", "b 10.2.0.0/31"], ["a 10.1.1.0/31", "c 10.2.1.0/31"], {"aa"}),
        (["d 172.17.0.1/16"], ["d 172.17.0.1/16"], set()),
    ],
    ids=["a subnet each", "one subnet", "routed", "the same address on every host"],
)
def test_interfaces_are_paired_one_to_one(ours, theirs, pairs):
    ours, theirs = (interfaces(*(f"{line} 0" for line in lines)) for lines in (ours, theirs))
    assert {near.name + far.name for near, far in pair_interfaces(ours, theirs)} == pairs
