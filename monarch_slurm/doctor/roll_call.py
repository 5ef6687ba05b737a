"""Waits for a job's nodes to answer, and names those that do not."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from typing import TypeVar

from monarch_slurm.actor import Future
from monarch_slurm.doctor.findings import EXCLUDE, Finding, broken
from monarch_slurm.doctor.hosts import SHARE_DIRECTORY
from monarch_slurm.doctor.ward import START_SECONDS, FailedCall, collect
from monarch_slurm.errors import SlurmError
from monarch_slurm.report.history import RunState
from monarch_slurm.report.logs import last_lines, tail
from monarch_slurm.rundir import RunDir, exists_uncached
from monarch_slurm.slurm import commands

R = TypeVar("R")

_LAUNCH_SECONDS = 20
"""srun opens each node's log as it starts the task, long before we can ask."""
_STARTUP_ERROR = re.compile(r"^[\w.]+Error: |No module named|execve\(\)")
"""What Python or srun prints last when an agent cannot start."""


def wait_for_nodes(
    asked: Mapping[int, Future[R]], rundir: RunDir
) -> tuple[dict[int, R], list[Finding]]:
    """Wait for the nodes' answers. Return them by node number, with findings on silent nodes."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < START_SECONDS:
        silent = [node for node, future in asked.items() if not future._is_ready()]
        is_late = waited > _LAUNCH_SECONDS
        if not silent or (is_late and all(_will_never_answer(node, rundir) for node in silent)):
            break
        time.sleep(min(0.05 + waited / 20, 2))
    answers, findings = {}, []
    for node, answer in collect(asked, 0).items():
        if not isinstance(answer, FailedCall):
            answers[node] = answer
            continue
        reason = answer.reason if asked[node]._is_ready() else f"it was silent for {waited:.0f} s"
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
