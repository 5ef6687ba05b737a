"""Runs `doctor`: first the login checks, and then doctor/program.py on the nodes.

That program is started as a run of its own, so that it takes the same path as training.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from monarch_slurm.doctor import login_checks, program
from monarch_slurm.doctor.findings import Finding, broken, from_json, is_healthy, merged, ok
from monarch_slurm.doctor.host_checks import SHARE_DIRECTORY
from monarch_slurm.doctor.program import Requirements, findings_file
from monarch_slurm.errors import InputError, MonarchSlurmError, SlurmError
from monarch_slurm.launch import launcher
from monarch_slurm.launch.handle import Run
from monarch_slurm.launch.preflight import rundir_of
from monarch_slurm.launch.submit import submit
from monarch_slurm.planning.planner import named_gpu, why_not_planned, with_model_sizes
from monarch_slurm.planning.search import best_plan
from monarch_slurm.planning.traces import shared_tracer
from monarch_slurm.recipe.schema import Recipe, RecoverySection, RunSection
from monarch_slurm.recipe.time_limit import parse_time_limit
from monarch_slurm.rocm import presets
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events, is_disk_full, nearest_existing, read_json
from monarch_slurm.rundir.logs import tail
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import IS_SUCCESSOR, SlurmJob

_JOB_MINUTES = 20
_MAX_SPARES = 1024


@shared_tracer()
def examine(recipe: Recipe, *, submits: bool) -> list[Finding]:
    """Run all checks. With `submits`, the nodes are checked in a job of their own."""
    sized = None  # The recipe with its model's sizes filled in, if they are known.
    with contextlib.suppress(MonarchSlurmError):
        sized = None if recipe.run.own_code else with_model_sizes(recipe)
    job = SlurmJob.from_environment()
    described = presets.describe(recipe, job.nodes if job else None)
    findings = [ok("presets", line) for line in described]
    storage = login_checks.check_storage(rundir_of(recipe), sized)
    findings.append(storage)
    can_start, has_slurm = storage.check != "run.dir", True
    try:
        findings += login_checks.check_slurm(recipe, None if submits else job)
        if submits and any(finding.check == "sbatch" for finding in findings):
            can_start = False
    except SlurmError as error:
        if submits:
            raise InputError(f"--submit needs Slurm: {error}. Run it on a login node.") from None
        has_slurm = False
        findings.append(login_checks.without_slurm(recipe, error))
    if has_slurm and not (submits or job):
        findings += [*login_checks.check_job_keys(recipe), *login_checks.check_python(recipe)]
        findings.append(ok("nodes", "not checked from a login node. `doctor --submit` does that"))
    elif can_start:
        findings += check_nodes(recipe, _requirements(recipe, sized), submits=submits)
    return merged(findings)


def _requirements(recipe: Recipe, sized: Recipe | None) -> Requirements:
    rundir = rundir_of(recipe)
    # A container is given only the directory of its own run.
    is_in_reach = rundir.journal.is_dir() and rundir.control.is_dir() and not recipe.slurm.container
    needs = Requirements(recipe.cluster.device, str(rundir) if is_in_reach else None, 0, 0)
    with contextlib.suppress(InputError):  # `plan` explains such errors.
        if sized and not why_not_planned(sized) and (gpu := named_gpu(sized)):
            host = best_plan(sized, gpu, sized.cluster.nodes).host
            snapshots = host.parts["snapshots"]
            return replace(needs, host_bytes=host.total - snapshots, snapshot_bytes=snapshots)
    return needs


def check_nodes(recipe: Recipe, needs: Requirements, *, submits: bool) -> list[Finding]:
    """Check the nodes of a new job if `submits`, else those of this job, else this machine."""
    home, job = rundir_of(recipe).path, SlurmJob.from_environment()
    nodes = recipe.cluster.all_nodes if submits else job.nodes if job else 1
    existing = nearest_existing(home.parent)
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        rundir = RunDir(tempfile.mkdtemp(prefix=f"{home.name}-doctor-", dir=home.parent))
    except OSError as error:
        text = f"the checks need a folder beside run.dir, in {home.parent}: {error.strerror}"
        if is_disk_full(error):
            return [broken("job", text, RunDir(home).advice_on(error))]
        return [broken("job", text, "Give doctor a run.dir inside a folder of your own.")]
    findings: list[Finding] = []
    try:
        own = doctor_recipe(recipe, rundir, needs, nodes)
        with contextlib.redirect_stdout(sys.stderr):
            _submit_and_wait(own) if submits else _run(own)
        findings = _read_findings(rundir)
    except InputError as error:
        return [broken("job", f"the checks cannot start: {error}", "Training would not either.")]
    finally:
        if is_healthy(findings):
            _remove(rundir.path, up_to=existing)
    if not is_healthy(findings):
        findings.append(ok("logs", f"kept in {rundir.logs}; you may delete the folder above it"))
    return findings


def doctor_recipe(recipe: Recipe, rundir: RunDir, needs: Requirements, nodes: int) -> Recipe:
    """Return the doctor's recipe: the user's resources and environment, but not their run."""
    slurm, spares = recipe.slurm, min(nodes - 1, _MAX_SPARES)
    extra = slurm.extra_options
    asked = extra.pop("time", None) or slurm.time
    seconds = min(parse_time_limit(str(asked or 0)) or 60 * _JOB_MINUTES, 60 * _JOB_MINUTES)
    for name in ("requeue", "dependency", "begin", "time-min", "signal", "output", "error"):
        extra.pop(name, None)
    return Recipe(
        run=RunSection(
            name=f"{recipe.run.name}-doctor",
            dir=str(rundir),
            program=f"{program.__name__}:{program.main.__name__}",
            args=[json.dumps(asdict(needs))],
            freeze=False,
        ),
        cluster=replace(
            recipe.cluster,
            nodes=nodes - spares,
            spare_nodes=spares,
            min_nodes=None,
            device="cpu",  # Otherwise a lack of GPUs would end the run before it is explained.
            quick_check=False,
            telemetry_seconds=None,
        ),
        slurm=replace(
            slurm,
            time=f"{seconds // 60}:{seconds % 60:02}",
            extra=extra | {"no-requeue": True, "no-kill": True},
        ),
        recovery=RecoverySection(
            max_restarts=0,
            max_requeues=0,
            max_interruptions=0,
            heartbeat_timeout=recipe.recovery.heartbeat_timeout,
        ),
        env=recipe.env,
    )


def _run(recipe: Recipe) -> None:
    os.environ.pop(IS_SUCCESSOR, None)  # It names the user's run, and not the doctor's.
    if launcher.run(recipe, []) in ("stopped", "cancelled"):
        raise KeyboardInterrupt


def _submit_and_wait(recipe: Recipe) -> None:
    queued = submit(recipe)
    note = f"Waiting for job {queued.job_id}, which checks the nodes. Ctrl-C cancels it."
    print(note, flush=True)
    try:
        queued.wait()
    except KeyboardInterrupt:
        queued.cancel()
        raise


def _read_findings(rundir: RunDir) -> list[Finding]:
    status, findings = Run(rundir.path).status(), []
    with contextlib.suppress(FileNotFoundError):
        os.listdir(rundir.path)  # Listing the folder refreshes NFS's cache.
        findings = from_json(read_json(findings_file(rundir)))
    if status.state != "completed":
        findings.append(_unfinished(rundir, status.error or f"The job was {status.state}."))
    return findings


def _unfinished(rundir: RunDir, error: str) -> Finding:
    """Explain why the checks did not finish, and name the nodes that are to blame."""
    run_state = RunState.read(rundir)
    failure, job_id = run_state.last_failure, run_state.job_id
    nodes = [*run_state.bad_hosts, *([failure.host] if failure and failure.host else [])]
    aborts = [event for _, event in run_state.record.entries if isinstance(event, events.Aborted)]
    nodes += [abort.host for abort in aborts if abort.host]
    fix = "Training would end in the same way. Mend that, and check again."
    if run_state.batch and job_id and not rundir.job_log(job_id).exists():
        with contextlib.suppress(SlurmError, KeyError):
            nodes.append(commands.show_job(job_id)["BatchHost"])
            error, fix = f"its first node wrote no log. {error}", SHARE_DIRECTORY
    elif job_id and not run_state.controller:
        logs = (rundir.job_log(job_id), rundir.agent_log(0))
        error += "".join(tail(log, 6) for log in logs if log.name not in error)
    return broken("job", f"the checks did not finish: {error}", fix, *dict.fromkeys(nodes))


def _remove(folder: Path, *, up_to: Path) -> None:
    """Delete a folder, and the parents that were made for it unless others have used them."""
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        while (folder := folder.parent) != up_to:
            folder.rmdir()
