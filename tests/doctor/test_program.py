from dataclasses import replace

from monarch_slurm import load_recipe
from monarch_slurm.data.corpus import Corpus
from monarch_slurm.doctor import findings, program
from monarch_slurm.doctor.probes import FailedCall
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, read_json
from tests.doctor.synthetic import HOST, MI300X, ROCM, SimulatedWorkers, faults
from tests.support.runs import TINY


def test_an_examination_of_gpu_nodes_goes_on_without_the_bad_ones(tmp_path, monkeypatch):
    versions = {"torch": ROCM.version, "rocm": "7.2.0", "amdgpu": "6.16.6"}
    host = replace(HOST, versions=versions, granted_gpus=8, fabric="infiniband")
    facts = [replace(host, name=name) for name in "abcdefg"]
    facts[3] = replace(facts[3], kfd_problem="it has no /dev/kfd")
    workers = SimulatedWorkers(lambda group: 4e10)
    workers.transports = {"a": {"P2P", "NET/IB"}, "f": {"P2P", "NET/Socket"}}
    workers.stop = lambda nodes: None

    class Simulated(program.NodeChecks):
        def _gather_host_facts(self):
            self._hosts = {host.name: number for number, host in enumerate(facts)}
            return facts

        def _ask_torch(self, nodes):
            return dict.fromkeys(nodes, MI300X) | {"e": FailedCall("it was killed by SIGABRT")}

    def make_workers(hosts, kind, per_node, rundir):
        assert (kind, per_node) == ("cuda", 8)
        return workers

    monkeypatch.setattr(program, "ProbeWorkers", make_workers)
    rundir = RunDir(tmp_path)
    StoredRecipe(load_recipe(TINY, ["cluster.procs_per_node=auto"]), Corpus()).write(rundir)
    Simulated(rundir, program.Requirements("auto", None, 0, 0)).run()
    found = findings.from_json(read_json(program.findings_file(rundir)))
    assert sorted((node, check) for _, check, node in faults(found)) == [
        ("b", "multiply"),
        ("c", "multiply"),
        ("d", "gpus"),
        ("e", "gpus"),
        ("f", "transport"),
    ]
    assert "over 3 nodes" in findings.as_text(found)
    assert "cluster.presets=[infiniband,mi300x]" in found[-1].text
