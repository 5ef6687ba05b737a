"""Which transports RCCL really chose, from what it logs under NCCL_DEBUG=INFO."""

import re
from collections.abc import Iterator, Set

from monarch_slurm.doctor.findings import Finding, broken, ok, warning

_CHANNEL = re.compile(r"NCCL INFO (?:Channel|Ring) .* via (P2P|SHM|direct shared|NET/[^/\n]+)")
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_TCP = "NET/Socket"
_VERBS = (
    "Check that libibverbs and the card's provider are installed, also in a container, and that "
    "NCCL_IB_DISABLE is unset and NCCL_IB_HCA names live cards."
)
_PLUGIN = (
    "Load the aws-ofi-nccl plugin in slurm.setup: librccl-net.so must be on LD_LIBRARY_PATH, or "
    "named by NCCL_NET_PLUGIN, also in a container."
)


def transports_in(log: str) -> set[str]:
    """Return the transports that an RCCL log names, such as P2P, SHM, NET/IB and NET/Socket."""
    found = {"SHM" if way == "direct shared" else way for way in _CHANNEL.findall(log)}
    if not any(way.startswith("NET/") for way in found):  # its channels may stay within the node
        found |= {f"NET/{name.strip()}" for name in _NETWORK.findall(log)}
    return found


def judge_transports(
    node: str, transports: Set[str], fabric: str | None, *, has_peers: bool
) -> Iterator[Finding]:
    """Report it if RCCL has fallen back to TCP or to host memory on a node."""
    transports = {way for way in transports if has_peers or not way.startswith("NET/")}
    if not transports:
        fix = "Run with env.NCCL_DEBUG=INFO, and look for `via` in the ranks' logs."
        yield warning("transport", "RCCL's log does not say which transport it chose", fix, node)
        return
    if _TCP in transports and fabric:
        text = f"RCCL has fallen back to TCP, although there is a {fabric} card"
        # Many plain Ethernet cards could do RoCE, on a network that cannot.
        level = warning if fabric == "roce" else broken
        yield level("transport", text, _PLUGIN if fabric == "slingshot" else _VERBS, node)
    elif _TCP in transports:
        text = "RCCL uses TCP between nodes, and no RDMA card is to be seen"
        fix = "If the site has a fast network, ask how jobs get it. Else consider diloco."
        yield warning("transport", text, fix, node)
    if "SHM" in transports:
        text = "some GPUs exchange data through host memory, and not directly"
        fix = "Unset NCCL_P2P_DISABLE, and ask for whole nodes. Without XGMI it may be normal."
        yield warning("transport", text, fix, node)
    if not transports & {_TCP, "SHM"}:
        yield ok("transport", f"RCCL uses {', '.join(sorted(transports))}", node)
