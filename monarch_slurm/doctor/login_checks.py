"""The checks that need no compute node: the partition, the storage, the recipe's keys and torch."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.doctor.findings import Finding, broken, gib, is_healthy, ok, warning
from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.launch.preflight import check_site, rundir_of
from monarch_slurm.node.placement import check_cpu_masks
from monarch_slurm.node.versions import INSTALL_ROCM_TORCH, cpu_only_torch_problem, torch_build
from monarch_slurm.planning.traces import UntraceableError, model_sizes
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recipe.time_limit import parse_time_limit
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, nearest_existing, try_writing
from monarch_slurm.slurm import grace
from monarch_slurm.slurm.grace import Fields, Options
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.sbatch import batch_script, sbatch_options, setup_lines
from monarch_slurm.slurm.submission import JobRefusedError, Submission

_USUAL_SAVE_SECONDS = 60


def judge_request(
    options: Options, partitions: list[dict[str, str]], config: Fields, save_seconds: float | None
) -> Iterator[Finding]:
    """Check sbatch options against each partition's limits, grace time and requeue policy."""
    by_name = {partition["PartitionName"]: partition for partition in partitions}
    names = grace.partition_names(options, partitions)
    choices = f"Set slurm.partition to one of: {', '.join(by_name)}."
    if not names:
        yield warning("partition", "none is named, and the site has no default", choices)
    for name in names:
        if name not in by_name:
            yield broken("partition", f"there is no partition {name}", choices)
            continue
        yield from _judge_limits(options, by_name[name])
        yield _judge_preemption(by_name[name], config, save_seconds)
    yield _judge_requeues(options, config)


def _judge_limits(options: Options, partition: Fields) -> list[Finding]:
    name, findings = partition["PartitionName"], []
    # A QOS may lift a partition's limits, and only the accounting database knows.
    beyond = warning if "qos" in options else broken
    limit, asked = partition.get("MaxTime", "UNLIMITED"), str(options.get("time", ""))
    if (most := _seconds(limit)) and asked and (_seconds(asked) or most + 1) > most:
        fix = f"Set slurm.time={limit} or less. The run is requeued as often as it needs."
        findings.append(beyond("partition", f"{name} allows {limit}, not {asked}", fix))
    nodes = _number(options.get("nodes")) or 1
    sizes = [_number(partition.get(field)) for field in ("MaxNodes", "TotalNodes")]
    largest = min((size for size in sizes if size is not None), default=nodes)
    smallest = max(_number(partition.get("MinNodes")) or 1, 1)
    if not smallest <= nodes <= largest:
        text = f"{name} takes jobs of {smallest} to {largest} nodes, not {nodes}"
        fix = "Change cluster.nodes, cluster.spare_nodes or slurm.partition."
        findings.append(beyond("partition", text, fix))
    if (state := partition.get("State", "UP")) != "UP":
        fix = "Wait, or choose another slurm.partition."
        findings.append(warning("partition", f"{name} is {state}, and starts no jobs", fix))
    if not asked and (usual := _seconds(partition.get("DefaultTime", ""))) and usual < 3600:
        text = f"slurm.time is not set, so each job gets {partition['DefaultTime']}"
        findings.append(warning("partition", text, f"Set it. {name} allows {limit}."))
    time = f"a time limit of {limit}" if most else "no time limit"
    return findings or [ok("partition", f"{name} takes up to {largest} nodes, with {time}")]


def _judge_preemption(partition: Fields, config: Fields, save_seconds: float | None) -> Finding:
    if grace.is_preempted_by_qos(config):
        return ok("grace", "the QOS decides on preemption and its grace time: `sacctmgr show qos`")
    name, given = partition["PartitionName"], grace.partition_grace(partition, config)
    if given.seconds is None:
        return ok("grace", given.source)
    if "CANCEL" in partition["PreemptMode"].upper() and not _number(partition.get("GraceTime")):
        text = f"{name} cancels preempted jobs with no grace time"
        fix = "Choose another slurm.partition, or submit the run again after a preemption."
        return warning("grace", f"{text}, so they cannot requeue themselves", fix)
    seconds, needed = given.seconds, save_seconds or _USUAL_SAVE_SECONDS
    text = f"a job preempted in {name} has {seconds} s to save ({given.source})"
    if seconds >= needed:
        return ok("grace", text)
    takes = f"this run's saves take {needed:.0f} s" if save_seconds else "a large model needs more"
    fix = "Lower checkpoint.every_seconds to lose less, or ask the site for a longer GraceTime."
    return warning("grace", f"{text}, and {takes}", fix)


def _judge_requeues(options: Options, config: Fields) -> Finding:
    if not options.get("requeue"):
        text = "the job may not be requeued, so it can come back only by submitting a successor"
        return warning("requeue", text, "Unless the site wants that, remove it from slurm.extra.")
    default = "" if config.get("JobRequeue") != "0" else ", which overrides the site's JobRequeue=0"
    return ok("requeue", f"the job asks for --requeue{default}")


def _seconds(text: str) -> int | None:
    try:
        return parse_time_limit(text)
    except InputError:  # Slurm prints NONE for a limit that is not set.
        return None


def _number(text: object) -> int | None:
    match = re.match(r"\d+", str(text))
    return int(match[0]) if match else None


def check_storage(rundir: RunDir, sized: Recipe | None) -> Finding:
    """Check that the run directory can be written, and has room if the model's size is known."""
    nearest = nearest_existing(rundir.path)
    try:
        try_writing(nearest)
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        text = f"cannot write to {rundir}: {error.strerror}"
        return broken("run.dir", text, rundir.advice_on(error))
    if sized is not None:
        with contextlib.suppress(UntraceableError):
            return judge_room(sized, free, len(list_checkpoints(rundir)))
    return ok("storage", f"{gib(free)} free at {nearest}; the checkpoints' size is not known")


def judge_room(recipe: Recipe, free: int, present: int) -> Finding:
    """Compare the free bytes with what the checkpoints need, beyond the `present` ones."""
    sizes = model_sizes(recipe)
    size = sizes.saved_bytes + sizes.saved_bytes_per_replica
    # Only a launch turns `train.epochs` into steps, so the number of milestones is not known here.
    every = None if recipe.train.epochs else recipe.checkpoint.keep_every
    # An old checkpoint is deleted only after the new one is complete.
    count = recipe.checkpoint.keep + 1 + (recipe.train.steps // every if every else 0)
    text = f"{gib(free)} free, for {count} checkpoints of {gib(size)}"
    if free >= size * max(count - present, 1):
        if recipe.train.epochs and recipe.checkpoint.keep_every:
            text += ". Milestones are not counted, as train.epochs leaves their number open"
        return ok("storage", f"{text}. Quotas are not seen")
    fits_but_for_milestones = free >= size * max(recipe.checkpoint.keep + 1 - present, 1)
    level = warning if fits_but_for_milestones else broken
    fix = "Free some space, lower checkpoint.keep or raise checkpoint.keep_every."
    return level("storage", f"only {text}", fix)


def check_slurm(recipe: Recipe, job: SlurmJob | None) -> Iterator[Finding]:
    """Check the job's request. Inside a job, which was granted, only the site's policies matter."""
    rundir = rundir_of(recipe)
    options = sbatch_options(recipe, rundir)
    asked = dict(options)
    if job:
        asked = {"nodes": str(job.nodes), "requeue": options.get("requeue", False)}
    if name := os.environ.get("SLURM_JOB_PARTITION" if job else "SBATCH_PARTITION"):
        asked.setdefault("partition", name)
    saves = RunState.read(rundir).save_seconds[-5:]
    config, partitions = grace.read_config(), grace.read_partitions()
    findings = list(judge_request(asked, partitions, config, max(saves, default=None)))
    yield from findings
    if job is None and is_healthy(findings):
        try:
            Submission(rundir, batch_script(options, [], "true"), options).check()
        except JobRefusedError as error:
            yield broken("sbatch", error.reason, error.fix)
        except InputError as error:
            yield broken("sbatch", str(error), "Change that; no job can be submitted as it is.")


def without_slurm(recipe: Recipe, error: SlurmError) -> Finding:
    """Return the finding for a machine on which Slurm does not answer."""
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


def check_python(recipe: Recipe) -> Iterator[Finding]:
    """Check the torch build of `slurm.python`, unless the job runs in a container."""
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
