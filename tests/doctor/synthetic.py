"""Synthetic facts and workers for the doctor's tests."""

from monarch_slurm.doctor.host_checks import GpuFacts, HostFacts
from monarch_slurm.doctor.probes import MatmulResult
from monarch_slurm.node.versions import TorchBuild

ROCM = TorchBuild("2.13.0+rocm7.2", hip="7.2.26015")
HOST = HostFacts(name="a", versions={"torch": ROCM.version}, build=ROCM)
MI300X = GpuFacts(("AMD Instinct MI300X",) * 8, ("gfx942",) * 8, ("gfx90a:xnack-", "gfx942"))


def faults(found):
    found = [item for item in found if item.level != "ok"]
    assert all(item.fix for item in found)
    return [(item.level, item.check, *item.nodes) for item in found]


class SimulatedWorkers:
    kind, per_node = "cuda", 2

    def __init__(self, rate):
        self.rate, self.failures, self.wrong_sums = rate, {}, []

    def all_reduce(self, groups):
        self.failures |= {group: "it hung" for group in groups if not self.rate(group)}
        return [*map(self.rate, groups)]

    def multiply(self, devices):
        odd = {("b", 1): MatmulResult("3 values are wrong"), ("c", 0): MatmulResult(None, 2e14)}
        return {device: odd.get(device, MatmulResult(None, 6e14)) for device in devices}
