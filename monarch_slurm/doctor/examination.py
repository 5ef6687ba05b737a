"""The whole of `doctor`: what can be checked from here, and then on the nodes."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from monarch_slurm.doctor import partition
from monarch_slurm.doctor.findings import Finding, broken, is_healthy, merged, ok, warning
from monarch_slurm.doctor.program import Requirements
from monarch_slurm.doctor.storage import check_storage
from monarch_slurm.doctor.visit import check_nodes
from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.launch.preflight import rundir_of
from monarch_slurm.launch.site import check_site
from monarch_slurm.node.cores import check_cpu_masks
from monarch_slurm.node.versions import INSTALL_ROCM_TORCH, cpu_only_torch_problem, torch_build
from monarch_slurm.planning.choice import named_gpu, why_not_planned
from monarch_slurm.planning.search import best_plan
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.report.history import RunState
from monarch_slurm.rocm import presets
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.script import batch_script, sbatch_options, setup_lines
from monarch_slurm.slurm.submission import JobRefusedError, Submission


def examine(recipe: Recipe, sized: Recipe | None, *, submits: bool) -> list[Finding]:
    """Run all checks. `sized` is the recipe with its model's sizes filled in, if they are known."""
    job = SlurmJob.from_environment()
    findings = [
        ok("presets", line) for line in presets.describe(recipe, job.nodes if job else None)
    ]
    findings.append(storage := check_storage(rundir_of(recipe), sized))
    can_start, has_slurm = storage.check != "run.dir", True
    try:
        findings += _check_slurm(recipe, None if submits else job)
        if submits and any(finding.check == "sbatch" for finding in findings):
            can_start = False
    except SlurmError as error:
        if submits:
            raise InputError(f"--submit needs Slurm: {error}. Run it on a login node.") from None
        has_slurm = False
        findings.append(_without_slurm(recipe, error))
    if has_slurm and not (submits or job):
        findings += [*check_job_keys(recipe), *_check_python(recipe)]
        findings.append(ok("nodes", "not checked from a login node. `doctor --submit` does that"))
    elif can_start:
        findings += check_nodes(recipe, _needs(recipe, sized), submits=submits)
    return merged(findings)


def _check_slurm(recipe: Recipe, job: SlurmJob | None) -> Iterator[Finding]:
    """Check the job's request. Inside a job it has been granted, so only the policies count."""
    rundir = rundir_of(recipe)
    options = sbatch_options(recipe, rundir)
    asked = dict(options)
    if job:
        asked = {"nodes": str(job.nodes), "requeue": options.get("requeue", False)}
    if name := os.environ.get("SLURM_JOB_PARTITION" if job else "SBATCH_PARTITION"):
        asked.setdefault("partition", name)
    saves = RunState.read(rundir).save_seconds[-5:]
    config, partitions = partition.read_config(), partition.read_partitions()
    findings = list(partition.judge_request(asked, partitions, config, max(saves, default=None)))
    yield from findings
    if job is None and is_healthy(findings):
        try:
            Submission(rundir, batch_script(options, [], "true"), options).check()
        except JobRefusedError as error:
            yield broken("sbatch", error.reason, error.fix)
        except InputError as error:
            yield broken("sbatch", str(error), "Change that; no job can be submitted as it is.")


def _without_slurm(recipe: Recipe, error: SlurmError) -> Finding:
    first_line = str(error).partition("\n")[0]
    if recipe.slurm.partition or recipe.slurm.account or SlurmJob.from_environment():
        fix = "To check the partition, run this on a login node."
        return warning("slurm", f"it does not answer: {first_line}", fix)
    return ok("slurm", "none answers here, so this machine is checked as one node")


def check_job_keys(recipe: Recipe) -> Iterator[Finding]:
    """Report the keys that `submit` would refuse. A check on the nodes finds them as it starts."""
    for check in (check_cpu_masks, check_site, lambda recipe: setup_lines(recipe.slurm.setup)):
        try:
            check(recipe)
        except InputError as error:
            yield broken("recipe", str(error), "Change that key; no job starts with it.")


def _check_python(recipe: Recipe) -> Iterator[Finding]:
    python = recipe.slurm.python
    if recipe.slurm.container:
        return
    if problem := cpu_only_torch_problem(recipe):
        yield broken("torch", problem.removesuffix(f". {INSTALL_ROCM_TORCH}"), INSTALL_ROCM_TORCH)
    elif build := torch_build(python):
        rocm = f", for ROCm {build.rocm or build.hip}" if build.hip else ""
        yield ok("torch", f"{build.version}{rocm}")
    else:
        text = f"{python or 'this Python'} cannot be run here, or has no torch"
        yield warning("torch", text, "Check slurm.python. `doctor --submit` tries it on the nodes.")


def _needs(recipe: Recipe, sized: Recipe | None) -> Requirements:
    rundir = rundir_of(recipe)
    # A container is given only the directory of its own run.
    is_in_reach = rundir.journal.is_dir() and rundir.control.is_dir() and not recipe.slurm.container
    needs = Requirements(recipe.cluster.device, str(rundir) if is_in_reach else None, 0, 0)
    with contextlib.suppress(InputError):  # `plan` explains those
        if sized and not why_not_planned(sized) and (gpu := named_gpu(sized)):
            host = best_plan(sized, gpu, sized.cluster.nodes).host
            snapshots = host.parts["snapshots"]
            return replace(needs, host_bytes=host.total - snapshots, snapshot_bytes=snapshots)
    return needs
