"""Where a job's nodes hang in the network, if Slurm knows."""

import re

from monarch_slurm.errors import SlurmError
from monarch_slurm.slurm import commands

MAX_HOSTS = 200_000
_PART = r"[^,\[\]]|\[[0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*\]"
_NAME = re.compile(rf"(?:{_PART})+")


def switch_paths(node_list: str) -> list[list[str]]:
    """For each node, the switches above it from the top."""
    return paths_in(commands.call(["scontrol", "show", "topology"]), commands.node_names(node_list))


def paths_in(topology: str, nodes: list[str]) -> list[list[str]]:
    switches = []
    for line in topology.splitlines():
        fields = dict(re.findall(r"(\w+)=(\S+)", line))
        if (name := fields.get("SwitchName") or fields.get("BlockName")) and "Nodes" in fields:
            level = fields.get("Level", "")
            switches.append((int(level) if level.isdecimal() else 0, name, fields["Nodes"]))
    paths: dict[str, list[str]] = {node: [] for node in nodes}
    for _, name, below in sorted(switches, key=lambda switch: -switch[0]):
        for node in paths.keys() & expand_hosts(below):
            paths[node].append(name)
    return [paths[node] for node in nodes]


def expand_hosts(text: str) -> list[str]:
    """As `scontrol show hostnames`, which would have to be started for each switch."""
    names = _NAME.findall(text)
    if ",".join(names) != text:
        raise SlurmError(f"Cannot read the host list {text[:80]!r}")
    hosts: list[str] = []
    for name in names:
        stems = [""]
        for position, part in enumerate(re.split(r"[\[\]]", name)):
            endings = _numbers(part) if position % 2 else [part]
            _require_few(len(hosts) + len(stems) * len(endings))
            stems = [stem + ending for stem in stems for ending in endings]
        hosts += stems
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for first, _, last in (span.partition("-") for span in ranges.split(",")):
        span = range(int(first), int(last or first) + 1)
        _require_few(len(numbers) + len(span))
        numbers += [str(number).zfill(len(first)) for number in span]
    return numbers


def _require_few(count: int) -> None:
    if count > MAX_HOSTS:
        raise SlurmError(f"A host list may name at most {MAX_HOSTS:,} hosts")
