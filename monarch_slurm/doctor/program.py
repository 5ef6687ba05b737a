"""The controller program that checks a job's nodes, and leaves its findings in the run directory.

All nodes but the first are the run's spares. So the program starts without them, and no fault of
theirs can end it.
"""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from monarch_slurm import actor
from monarch_slurm.actor import Future, HostMesh, run_on_hosts, run_on_proc
from monarch_slurm.doctor import benchmarks, host_checks
from monarch_slurm.doctor.findings import EXCLUDE, Finding, as_json, bad_nodes, broken, is_healthy
from monarch_slurm.doctor.host_checks import SHARE_DIRECTORY, GpuFacts, HostFacts, judge_transports
from monarch_slurm.doctor.probes import START_SECONDS, FailedCall, ProbeWorkers, collect
from monarch_slurm.errors import SlurmError
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, exists_uncached, write_json
from monarch_slurm.rundir.logs import last_lines, tail
from monarch_slurm.slurm import commands

R = TypeVar("R")

_LAUNCH_SECONDS = 20
"""A node with no log after this long never started: srun opens the log as it starts the task."""
_STARTUP_ERROR = re.compile(r"^[\w.]+Error: |No module named|execve\(\)")
"""What Python or srun prints last when an agent cannot start."""


def wait_for_nodes(
    asked: Mapping[int, Future[R]], rundir: RunDir
) -> tuple[dict[int, R], list[Finding]]:
    """Wait for the nodes' answers. Return them by node number, with findings on silent nodes."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < START_SECONDS:
        silent = [node for node, future in asked.items() if not future.done()]
        is_late = waited > _LAUNCH_SECONDS
        if not silent or (is_late and all(_will_never_answer(node, rundir) for node in silent)):
            break
        time.sleep(min(0.05 + waited / 20, 2))
    answers, findings = {}, []
    for node, answer in collect(asked, 0).items():
        if not isinstance(answer, FailedCall):
            answers[node] = answer
            continue
        reason = answer.reason if asked[node].done() else f"it was silent for {waited:.0f} s"
        findings.append(broken("node", *_explain(node, reason, rundir), _node_name(node)))
    return answers, findings


def _explain(node: int, reason: str, rundir: RunDir) -> tuple[str, str]:
    """Return the text and the fix of the finding about a node that did not answer."""
    if error := _join_error(node, rundir):
        return error, f"If the other nodes reach it: {EXCLUDE}"
    if exists_uncached(log := rundir.agent_log(node)):
        fix = f"Check that it has slurm.python, and reaches the first node. Else: {EXCLUDE}"
        return f"{reason}{tail(log, 6)}", fix
    text = "it wrote no log: srun cannot start a task there, or it cannot write to run.dir"
    return text, f"{SHARE_DIRECTORY} If the other nodes are sound: {EXCLUDE}"


def _join_error(node: int, rundir: RunDir) -> str | None:
    path = rundir.agent_join_error(RunState.read(rundir).job_epoch or 0, node)
    return path.read_text() if exists_uncached(path) else None


def _will_never_answer(node: int, rundir: RunDir) -> bool:
    log = rundir.agent_log(node)
    has_died = any(map(_STARTUP_ERROR.search, last_lines(log, 1)))
    failures = rundir.setup_failures(RunState.read(rundir).job_epoch or 0)
    setup_failed = exists_uncached(failures) and exists_uncached(failures / _node_name(node))
    return has_died or setup_failed or not exists_uncached(log) or bool(_join_error(node, rundir))


def _node_name(node: int) -> str:
    with contextlib.suppress(KeyError, IndexError, SlurmError):
        return commands.node_names(os.environ["SLURM_JOB_NODELIST"])[node]
    return f"node number {node}"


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
        self._record(host_checks.judge_versions({host.name: host.versions for host in facts}))
        self._record(map(host_checks.judge_directory, facts))
        needed, for_snapshots = self._needs.host_bytes, self._needs.snapshot_bytes
        self._record(host_checks.judge_memory(facts, needed, for_snapshots))
        gpus = self._find_gpus(facts)
        most_gpus = max((len(found.names) for found in gpus.values()), default=0)
        per_node = self._recipe.cluster.procs_per_node or most_gpus or 1
        workers = ProbeWorkers(self._hosts, "cuda" if gpus else "cpu", per_node, self._rundir)
        if nodes := self._sound_nodes():
            print(f"Timing {len(nodes)} node(s).", flush=True)
            self._record(benchmarks.check_devices(workers, nodes))
        if (nodes := self._sound_nodes()) and per_node > 1:
            self._record(benchmarks.check_within_nodes(workers, nodes))
        if len(nodes := self._sound_nodes()) > 1:
            self._record(benchmarks.check_between_nodes(workers, nodes))
        self._record(benchmarks.check_sums(workers, self._sound_nodes()))
        if gpus:
            names = {name for found in gpus.values() for name in found.names}
            self._record(self._judge_rccl(facts, names, workers, has_peers=len(nodes) > 1))
        workers.stop(list(self._hosts))

    def _record(self, findings: Iterable[Finding]) -> None:
        """Add findings and write them out at once, since the job may end at any time."""
        self._findings += findings
        write_json(findings_file(self._rundir), as_json(self._findings))

    def _sound_nodes(self) -> list[str]:
        bad = set(bad_nodes(self._findings))
        return [node for node in self._hosts if node not in bad]

    def _gather_host_facts(self) -> list[HostFacts]:
        # Node N is host N + 1. A message to a host waits until that host has joined.
        hosts = list(range(1, 1 + int(os.environ.get("SLURM_JOB_NUM_NODES", 1))))
        directories = [str(self._rundir), *filter(None, [self._needs.existing_run])]
        asked = run_on_hosts(hosts, host_checks.read_host_facts, self._recipe, directories)
        answers, absences = wait_for_nodes({host - 1: asked[host] for host in hosts}, self._rundir)
        self._record(absences)
        self._hosts = {host.name: node + 1 for node, host in answers.items()}
        return list(answers.values())

    def _find_gpus(self, facts: Sequence[HostFacts]) -> dict[str, GpuFacts]:
        """Return each node's GPUs, or nothing if the checks are to run on the CPUs."""
        if self._needs.device == "cpu":
            return {}
        is_required = self._needs.device == "gpu" or any(host.granted_gpus for host in facts)
        problems = {host.name: list(host_checks.judge_access(host)) for host in facts}
        usable = [host for host in facts if is_healthy(problems[host.name])]
        answers = self._ask_torch([host.name for host in usable])
        gpus = {node: found for node, found in answers.items() if isinstance(found, GpuFacts)}
        for node, answer in answers.items():
            if isinstance(answer, FailedCall):
                text = f"starting the GPU runtime failed: {answer.reason}"
                self._record([broken("gpus", text, f"If other nodes are sound: {EXCLUDE}", node)])
        if not is_required and not any(found.names for found in gpus.values()):
            self._record(host_checks.judge_idle_gpus(facts))
            return {}
        self._record(finding for found in problems.values() for finding in found)
        self._record(host_checks.judge_gpus(gpus, self._recipe.cluster.procs_per_node))
        for host in usable:
            if rocm := host.versions["rocm"]:
                self._record(host_checks.judge_driver(host.name, rocm, host.versions["amdgpu"]))
                self._record(host_checks.judge_kernel(host))
        for node in self._hosts.keys() - gpus.keys() if gpus else ():
            del self._hosts[node]
        return gpus

    def _ask_torch(self, nodes: Sequence[str]) -> dict[str, GpuFacts | FailedCall]:
        procs, asked = [], {}
        for node in nodes:
            procs.append(HostMesh.from_ids([self._hosts[node]]).spawn_procs(name=node))
            asked[node] = run_on_proc(procs[-1].proc_id(0), host_checks.read_gpu_facts)
        answers = collect(asked, START_SECONDS)
        for mesh in procs:
            mesh.kill()
        return answers

    def _judge_rccl(
        self, facts: list[HostFacts], gpu_names: set[str], workers: ProbeWorkers, *, has_peers: bool
    ) -> Iterator[Finding]:
        for host in facts:
            if (used := workers.transports.get(host.name)) is not None:
                yield from judge_transports(host.name, used, host.fabric, has_peers=has_peers)
        fabrics = {host.fabric for host in facts if has_peers}
        yield from host_checks.suggest_presets(self._recipe.cluster.presets, gpu_names, fabrics)
