"""Slurm's queue: what it says of any number of jobs at once, and the release of a held one.

A member of a job array goes by `ARRAY_INDEX`. Its plain id may be that of the whole array.
"""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.recipe.timelimit import parse_time_limit
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import JobInfo

_FIELDS = (
    "JobArrayID JobID Cluster State RestartCnt BatchFlag exit_code TimeLeft TimeLimit PreemptTime "
    "EndTime StartTime Reason"
)


@dataclass(frozen=True)
class _Row:
    name: str
    plain_id: str
    cluster: str
    info: JobInfo


class QueueSnapshot:
    """Answers for all of `job_ids` from one call of squeue, which the first question makes."""

    def __init__(self, job_ids: Iterable[str]) -> None:
        self._job_ids = set(job_ids)

    def info(self, job_id: str, cluster: str | None = None) -> JobInfo | None:
        """None means that the job's own cluster answered, and does not know it."""
        if job_id not in self._job_ids:
            raise SlurmError(f"Job {job_id} was queued after squeue was asked")
        if isinstance(rows := self._rows, SlurmError):
            raise rows
        if cluster is not None and cluster != self._cluster:
            raise SlurmError(f"Job {job_id} belongs to another cluster, {cluster}")
        if "_" not in job_id:
            return next((row.info for row in rows if row.plain_id == job_id), None)
        named = {row.name: row.info for row in rows}
        # Members that were cancelled together before they started share the array's own row.
        return named.get(job_id) or named.get(_array_of(job_id))

    @cached_property
    def _rows(self) -> list[_Row] | SlurmError:
        try:
            return _ask({*map(_array_of, self._job_ids)})
        except SlurmError as error:
            return error  # kept, or every job would wait in turn for a slurmctld that is down

    @cached_property
    def _cluster(self) -> str | None:
        assert isinstance(self._rows, list)
        named = {row.cluster for row in self._rows}
        return named.pop() if len(named) == 1 else commands.cluster_name()


def release_job(job_id: str) -> None:
    commands.call(["scontrol", "release", job_id])


def _array_of(job_id: str) -> str:
    return job_id.partition("_")[0]


def _ask(job_ids: Iterable[str]) -> list[_Row]:
    layout = ",".join(f"{name}:|" for name in _FIELDS.split())
    jobs = f"--jobs={','.join(sorted(job_ids))}"
    # SQUEUE_PARTITION and its kin would filter jobs out.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    env["SLURM_TIME_FORMAT"] = "%s"
    try:
        output = commands.call(["squeue", "-h", "-r", "--states=all", jobs, "-O", layout], env=env)
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise
    try:
        return [_row(line) for line in output.splitlines() if line.strip()]
    except ValueError:
        raise SlurmError(f"Cannot read squeue's answer to {jobs}: {output!r}") from None


def _row(line: str) -> _Row:
    name, plain_id, cluster, *rest = line.removesuffix("|").split("|", len(_FIELDS.split()) - 1)
    state, restarts, batch, exit_code, left, limit, preempted, end, start, reason = rest
    seconds_left = _seconds(left, limit)
    if preempted.isdigit() and end.isdigit():  # TimeLeft takes no note of a grace time
        seconds_left = max(int(end) - int(time.time()), 0)
    info = JobInfo(
        state=state,
        reason=reason,
        restarts=int(restarts),
        batch=batch != "0",
        # A script that dies of scancel's signal has a status too, but Slurm gives no reason.
        script_failed=exit_code not in ("0", "0:0") and reason != "None",
        seconds_left=seconds_left,
        time_limit=_seconds(limit, limit),
        preempted=preempted.isdigit(),
        preempted_without_grace=preempted.isdigit() and preempted == end,
        start_time=int(start) if start.isdigit() else None,
        preempt_time=int(preempted) if preempted.isdigit() else None,
    )
    return _Row(name, plain_id, cluster, info)


def _seconds(text: str, limit: str) -> int | None:
    try:
        return parse_time_limit(text) or (None if text == limit else 0)
    except InputError:
        return 0 if text == "INVALID" else None  # squeue's word for a negative time
