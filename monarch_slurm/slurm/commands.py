"""Slurm's commands, each with a timeout and a checked exit status. Nothing here needs sacct."""

import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from monarch_slurm.errors import SlurmError
from monarch_slurm.slurm import between
from monarch_slurm.slurm.signals import slurm_signals_blocked

T = TypeVar("T")

_TIMEOUT_SECONDS = 60
_PATIENCE_SECONDS = 600
_RETRY_SECONDS = 5
_PASSING = re.compile(
    "contact|no answer|timed out|unexpected message|zero bytes|communication|connection|socket"
    "|temporarily|standby|authentication|unreachable|no route|try again",
    re.I,
)
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


@dataclass(frozen=True)
class JobInfo:
    state: str
    reason: str
    restarts: int
    batch: bool
    script_failed: bool
    seconds_left: int | None
    time_limit: int | None
    preempted: bool
    preempted_without_grace: bool
    start_time: int | None = None
    """In Unix time. For a pending job, it is Slurm's estimate."""
    preempt_time: int | None = None
    """In Unix time, when the job's grace time began."""

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def running(self) -> bool:
        return self.state in ("RUNNING", "SUSPENDED")


@slurm_signals_blocked()  # or the end of the job would kill the command that asks about it
def call(arguments: Sequence[str], *, stdin: str = "", env: Mapping[str, str] | None = None) -> str:
    if (address := os.environ.get(between.PROXY_VARIABLE)) and arguments[0] in between.COMMANDS:
        return between.ask(address, arguments, stdin, env, _TIMEOUT_SECONDS + 10)
    try:
        result = subprocess.run(
            arguments,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            env=env,
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,  # out of reach of Ctrl-C
        )
    except OSError as error:
        raise SlurmError(f"Cannot run {arguments[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{arguments[0]} gave no answer in {_TIMEOUT_SECONDS} s") from None
    if result.returncode:
        raise SlurmError(result.stderr.strip() or f"{arguments[0]} failed ({result.returncode})")
    return result.stdout


def retry_while_unreachable(attempt: Callable[[], T]) -> T:
    """Try again for as long as slurmctld may only be out of reach, up to ten minutes."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return attempt()
        except SlurmError as error:
            if not _PASSING.search(str(error)) or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def cluster_name() -> str | None:
    match = re.search(r"^ClusterName\s*=\s*(\S+)", call(["scontrol", "show", "config"]), re.M)
    return match[1] if match else None


def sbatch(options: Sequence[str], script: Sequence[str], variables: Mapping[str, str]) -> str:
    """Queues one job, or one member of an array, and returns the id that it will call itself by."""
    answer = call(
        ["sbatch", "--parsable", *options, *script], env=environment_without_job() | {**variables}
    )
    job_id = answer.strip().splitlines()[-1].partition(";")[0]
    indices = [word.partition("=")[2] for word in options if word.startswith("--array=")]
    return "_".join([job_id, *indices[-1:]])


def cancel(job_id: str, *, only_if_pending: bool = False) -> None:
    try:
        call(["scancel", *(["--state=PENDING"] if only_if_pending else []), job_id])
    except SlurmError as error:
        if "Invalid job id" not in str(error) and "already completing" not in str(error):
            raise


def requeue(job_id: str) -> bool:
    """Requeue the job if it is running, never if it was cancelled. False where it is forbidden."""
    try:
        call(["scontrol", "requeue", "Incomplete", job_id])
    except SlurmError as error:
        if re.search("disabled|denied|not permitted|not supported", str(error), re.I):
            return False
        raise
    return True


def set_requeue(job_id: str, *, allowed: bool) -> None:
    call(["scontrol", "update", f"JobId={job_id}", f"Requeue={int(allowed)}"])


def show_job(job_id: str) -> dict[str, str]:
    """The fields of `scontrol show job`, less those that are not set."""
    output = call(["scontrol", "show", "job", job_id])
    fields = dict(reversed(re.findall(r"(?<!\S)([\w/]+)=(\S*)", output)))
    fields |= re.findall(r"\b(JobName|WorkDir)=(.*)$", output, re.M)  # may hold spaces
    return {name: value for name, value in fields.items() if value not in ("", "(null)", "N/A")}


def environment_without_job() -> dict[str, str]:
    """The environment, less what a surrounding job would leak into a new one."""
    in_job = "SLURM_JOB_ID" in os.environ
    leaks = re.compile(
        r"(SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_|SRUN_DEBUG|PMIX?_).*|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
        f"|{between.PROXY_VARIABLE}"
    )
    return {
        name: value for name, value in os.environ.items() if not (in_job and leaks.fullmatch(name))
    }


def node_names(node_list: str) -> list[str]:
    return call(["scontrol", "show", "hostnames", node_list]).split()


def node_address(node: str) -> str:
    """A name or address that resolves, which a node's name in Slurm need not."""
    match = re.search(r"NodeAddr=(\S+)", call(["scontrol", "show", "node", node]))
    return match[1] if match else node
