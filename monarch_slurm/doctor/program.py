"""The controller program that examines a job's nodes, and leaves its findings in the run directory.

All nodes but the first are the run's spares. So the program starts without them, and no fault of
theirs can end it.
"""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm import actor
from monarch_slurm.actor.calls import run_on_hosts, run_on_procs
from monarch_slurm.doctor import hosts, software, speeds
from monarch_slurm.doctor.findings import EXCLUDE, Finding, as_json, bad_nodes, broken, is_healthy
from monarch_slurm.doctor.roll_call import wait_for_nodes
from monarch_slurm.doctor.survey import GpuFacts, HostFacts, survey_gpus, survey_host
from monarch_slurm.doctor.transport import judge_transports
from monarch_slurm.doctor.ward import START_SECONDS, FailedCall, ProbeWorkers, collect, host_mesh
from monarch_slurm.rundir import RunDir, write_json
from monarch_slurm.stored import StoredRecipe


@dataclass(frozen=True)
class Requirements:
    """What the user's recipe needs of the nodes. The doctor's own recipe does not show it."""

    device: str
    existing_run: str | None
    host_bytes: int
    snapshot_bytes: int


def findings_file(rundir: RunDir) -> Path:
    """Return the file in which the program leaves its findings."""
    return rundir.path / "findings.json"


def main(_: actor.HostMesh) -> None:
    """Run the checks. The doctor's recipe names this function as its `run.program`."""
    actor.unhandled_fault_hook = lambda failure: None  # Each call handles its own failure.
    rundir = RunDir(os.environ["MONARCH_SLURM_RUN_DIR"])
    NodeChecks(rundir, Requirements(**json.loads(sys.argv[1]))).run()


class NodeChecks:
    """Runs the checks on a job's nodes in order, leaving out nodes once they are found broken."""

    def __init__(self, rundir: RunDir, needs: Requirements) -> None:
        self._rundir = rundir
        self._needs = needs
        self._recipe = StoredRecipe.read(rundir).recipe
        self._findings: list[Finding] = []
        self._hosts: dict[str, int] = {}

    def run(self) -> None:
        facts = self._gather_host_facts()
        self._record(software.judge_versions({host.name: host.versions for host in facts}))
        self._record(map(hosts.judge_directory, facts))
        self._record(hosts.judge_memory(facts, self._needs.host_bytes, self._needs.snapshot_bytes))
        gpus = self._find_gpus(facts)
        per_node = self._recipe.cluster.procs_per_node or max(
            [1, *(len(found.names) for found in gpus.values())]
        )
        workers = ProbeWorkers(self._hosts, "cuda" if gpus else "cpu", per_node, self._rundir)
        if nodes := self._sound_nodes():
            print(f"Timing {len(nodes)} node(s).", flush=True)
            self._record(speeds.check_devices(workers, nodes))
        if (nodes := self._sound_nodes()) and per_node > 1:
            self._record(speeds.check_within_nodes(workers, nodes))
        if len(nodes := self._sound_nodes()) > 1:
            self._record(speeds.check_between_nodes(workers, nodes))
        self._record(speeds.check_sums(workers, self._sound_nodes()))
        if gpus:
            self._record(self._judge_rccl(facts, gpus, workers, has_peers=len(nodes) > 1))
        workers.stop(list(self._hosts))

    def _record(self, findings: Iterable[Finding]) -> None:
        """Add findings and write them out at once, since the job may end at any time."""
        self._findings += findings
        write_json(findings_file(self._rundir), as_json(self._findings))

    def _sound_nodes(self) -> list[str]:
        bad = set(bad_nodes(self._findings))
        return [node for node in self._hosts if node not in bad]

    def _gather_host_facts(self) -> list[HostFacts]:
        nodes = range(int(os.environ.get("SLURM_JOB_NUM_NODES", 1)))
        directories = [str(self._rundir), *filter(None, [self._needs.existing_run])]
        # Node N is host N + 1. A message to a host waits until that host has joined.
        asked = run_on_hosts([node + 1 for node in nodes], survey_host, self._recipe, directories)
        answers, absences = wait_for_nodes({node: asked[node + 1] for node in nodes}, self._rundir)
        self._record(absences)
        self._hosts = {host.name: node + 1 for node, host in answers.items()}
        return list(answers.values())

    def _find_gpus(self, facts: Sequence[HostFacts]) -> dict[str, GpuFacts]:
        """Return each node's GPUs, or nothing if the checks are to run on the CPUs."""
        if self._needs.device == "cpu":
            return {}
        is_required = self._needs.device == "gpu" or any(host.granted_gpus for host in facts)
        problems = {host.name: list(software.judge_access(host)) for host in facts}
        usable = [host for host in facts if is_healthy(problems[host.name])]
        answers = self._ask_torch([host.name for host in usable])
        gpus = {node: found for node, found in answers.items() if isinstance(found, GpuFacts)}
        for node, answer in answers.items():
            if isinstance(answer, FailedCall):
                text = f"starting the GPU runtime failed: {answer.reason}"
                self._record([broken("gpus", text, f"If other nodes are sound: {EXCLUDE}", node)])
        if not is_required and not any(found.names for found in gpus.values()):
            self._record(software.judge_idle_gpus(facts))
            return {}
        self._record(finding for found in problems.values() for finding in found)
        self._record(software.judge_gpus(gpus, self._recipe.cluster.procs_per_node))
        for host in usable:
            if rocm := host.versions["rocm"]:
                self._record(software.judge_driver(host.name, rocm, host.versions["amdgpu"]))
                self._record(hosts.judge_kernel(host))
        for node in self._hosts.keys() - gpus.keys() if gpus else ():
            del self._hosts[node]
        return gpus

    def _ask_torch(self, nodes: Sequence[str]) -> dict[str, GpuFacts | FailedCall]:
        procs = {node: host_mesh(self._hosts[node]).spawn_procs(name=node) for node in nodes}
        asked = {node: run_on_procs(mesh._members, survey_gpus) for node, mesh in procs.items()}
        answers = collect(asked, START_SECONDS)
        for mesh in procs.values():
            mesh.kill()
        return {
            node: answer if isinstance(answer, FailedCall) else answer[0]
            for node, answer in answers.items()
        }

    def _judge_rccl(
        self,
        facts: Sequence[HostFacts],
        gpus: dict[str, GpuFacts],
        workers: ProbeWorkers,
        *,
        has_peers: bool,
    ) -> Iterator[Finding]:
        for host in facts:
            if (transports := workers.transports.get(host.name)) is not None:
                yield from judge_transports(host.name, transports, host.fabric, has_peers=has_peers)
        names = {name for found in gpus.values() for name in found.names}
        fabrics = {host.fabric for host in facts if has_peers}
        yield from hosts.suggest_presets(self._recipe.cluster.presets, names, fabrics)
