"""The recovery policy: a pure function from a run's standing and an event to what happens next.

No clock, I/O or torch. Whoever holds the journal folds it through `decide` to learn the standing.
Nodes are known by their number in the job.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from monarch_slurm.recovery.node_pool import STRIKES, NodePool
from monarch_slurm.rundir import events
from monarch_slurm.rundir.events import Event, FinalState, Rung

MAX_FAILED_SAVES = 3
MAX_SKIPS_IN_A_ROW = 5
_BLAMED_ON_NODES = ("worker_died", "hang", "gpu_fault", "corruption")
_SHARED_BY_REPLICAS = ("non_finite_loss", "corruption")


@dataclass(frozen=True)
class Limits:
    max_restarts: int
    max_requeues: int
    spare_nodes: int = 0
    min_nodes: int | None = None
    skip_non_finite: bool = False
    has_snapshots: bool = False
    min_replicas: int | None = None
    """Set if healthy replicas train on through a failure."""
    max_interruptions: int | None = None
    """Set for a script or a program. It applies until a `Loop` shows the run's progress."""


@dataclass(frozen=True)
class Restart:
    """Replace workers inside the allocation, on the standing's members."""

    rung: Rung = "restart"
    skip_step: int | None = None
    keeps_replicas: bool = False
    """Whether the healthy ones go on as they are. Otherwise all workers are replaced."""


@dataclass(frozen=True)
class Drain:
    """Have the workers save and halt."""


@dataclass(frozen=True)
class Requeue:
    """Give up the allocation and ask for another."""

    suspect: str | None = None
    """A host to leave out of it, if Slurm has other nodes for the job."""


@dataclass(frozen=True)
class Finish:
    state: FinalState
    error: str | None = None
    suspect: str | None = None
    """The only host that has shown the error. If Slurm has other nodes for the job, whoever holds
    the journal records `NodeExcluded` instead of ending the run."""


Action: TypeAlias = Restart | Drain | Requeue | Finish


@dataclass(frozen=True)
class KnownCrash:
    signature: str
    attempt: int
    process: str
    node: int | None
    host: str


@dataclass(frozen=True)
class PolicyState:
    phase: Literal["training", "growing", "vacating", "stopping", "requeuing", "finished"] = (
        "training"
    )
    node_pool: NodePool = field(default_factory=NodePool)
    highest_step: int = 0
    highest_saved: int = 0
    saved_anew: bool = False
    """Whether `highest_saved` has risen since the last recovery."""
    restarts: int = 0
    requeues: int = 0
    failed_saves: int = 0
    last_error: tuple[int, str] | None = None
    """The step and signature of the last failure that had one."""
    last_error_host: str | None = None
    """None if that failure came on several nodes."""
    failed_hosts: frozenset[str] = frozenset()
    """The hosts that have had a failure of their own since the run last made progress."""
    has_moved: bool = False
    """Whether the run has left such a host since it last made progress."""
    last_skips: tuple[int, ...] = ()
    has_retried_save: bool = False
    interruption: str = ""
    has_loop: bool = False
    interruptions: int = 0
    """The jobs that were taken away from code whose progress cannot be seen."""
    attempt: int = 0
    """Counts the starts of a job and the restarts inside one."""
    first_attempt_of_job: int = 0
    crashes: tuple[KnownCrash, ...] = ()
    """Of our own processes, since the run last saved progress."""
    fatal_error: str | None = None
    """Set once a crash has come twice, in case the controller does not live to end the run."""


Decision: TypeAlias = tuple[PolicyState, Action | None]


def is_majority(reached: int, voters: int, breaks_tie: Callable[[], bool]) -> bool:
    return 2 * reached > voters or (2 * reached == voters and breaks_tie())


def decide(run: PolicyState, event: Event, limits: Limits) -> Decision:
    is_training = run.phase in ("training", "growing")
    match event:
        case events.Launched():
            return PolicyState(highest_saved=run.highest_saved), None
        case events.Rewound(step=step):
            return replace(run, highest_saved=step), None
        case _ if run.phase == "finished":
            return run, None
        case events.Finished():
            return replace(run, phase="finished"), None
        case events.JobStarted(nodes=nodes):
            wanted = nodes - limits.spare_nodes
            return replace(
                run,
                phase="training",
                has_retried_save=False,
                attempt=run.attempt + 1,
                first_attempt_of_job=run.attempt + 1,
                node_pool=NodePool(nodes, wanted, (*range(wanted),)),
            ), None
        case events.SwitchesFound(paths=paths) if len(paths) == run.node_pool.nodes:
            return replace(run, node_pool=run.node_pool.ordered_by(paths)), None
        case events.NodeAiling(node=node):
            run = replace(
                run, node_pool=replace(run.node_pool, ailing=run.node_pool.ailing | {node})
            )
            must_move = run.phase == "training" and node in run.node_pool.members
            return (replace(run, phase="growing"), Drain()) if must_move else (run, None)
        case events.CancelRequested():
            return run, Finish("cancelled")
        case events.Completed():
            return run, Finish("completed")
        case events.Aborted(error=error, host=host):
            return run, _give_up(run, error, host, limits)
        case events.NodeExcluded():
            requeues = run.requeues + (run.phase != "requeuing")
            run = replace(run, phase="requeuing", requeues=requeues)
            return replace(run, has_moved=True, fatal_error=None), Requeue()
        case events.Restarted(rung=rung) if rung != "regroup":
            return replace(run, attempt=run.attempt + 1), None
        case events.Crashed():
            return _after_crash(run, event, limits)
        case events.Failed() | events.Drained() if run.fatal_error:
            return run, _give_up(run, run.fatal_error, _only_crashed_host(run), limits)
        case events.NodeLost() | events.NodeReturned():
            return _after_node_news(run, event, limits)
        case events.StragglerFound() if run.phase == "training":
            return _after_straggler(run, event.node)
        case events.ReplicaNotStarted(node=int(node)):
            return replace(
                run, node_pool=run.node_pool.with_strikes(node).with_replacements()
            ), None
        case events.Paused():
            return run, Restart("regroup", keeps_replicas=True)
        case events.CheckpointSkipped():
            return replace(run, highest_saved=0), None
        case events.LoopStarted(step=step):
            return replace(run, highest_saved=max(run.highest_saved, step), has_loop=True), None
        case events.GenerationStarted(source="disk", step=step):
            return replace(run, highest_saved=max(run.highest_saved, step)), None
        case events.CheckpointCommitted(step=step) if step > run.highest_saved:
            run = replace(run, highest_saved=step, saved_anew=True, failed_saves=0, crashes=())
            return run, None
        case events.CheckpointFailed(is_passing=False):
            return _after_failed_save(run, event)
        case events.StopRequested() if run.phase == "requeuing":
            return run, Finish("stopped")
        case events.StopRequested():
            return replace(run, phase="stopping"), Drain()
        case events.Interrupted(cause=cause) if is_training:
            return replace(run, phase="vacating", interruption=cause), Drain()
        case events.Failed() if is_training:
            return _after_failure(replace(run, phase="training"), event, limits)
        case events.Failed() if _is_leaving(run) and _replicas_go_on(event, limits):
            run = replace(run, node_pool=run.node_pool.with_replacements(), has_retried_save=True)
            return run, Restart("replica", keeps_replicas=True)
        case events.Failed() if _can_save_yet(run, event, limits):
            after = run.node_pool.with_replacements()
            restart = Restart(_rung(event, run.node_pool.members, after.members))
            return replace(run, node_pool=after, has_retried_save=True), restart
        case events.Drained() if run.phase == "growing":
            return _after_saving_to_move(run, event, limits)
        case events.Failed() | events.Drained() if run.phase == "requeuing":
            return run, Requeue()  # whoever decided this did not live to do it
        case events.Failed() | events.Drained() if run.phase == "vacating":
            return _after_interruption(run, limits)
        case events.Drained() if run.phase == "training":
            return run, None
        case events.Failed(detail=problem) | events.Drained(problem=str(problem)):
            if _has_unknown_progress(run, limits):
                return run, Finish(
                    "stopped", f"Its last save, if any, may be unfinished. {problem}"
                )
            return run, Finish("stopped", f"There was no last save. {problem}")
        case events.Drained():
            return run, Finish("stopped")
    return run, None


def is_part_of_known_crash(run: PolicyState, crash: events.Crashed) -> bool:
    """Whether other processes died of the same exception in this attempt, which counts as once."""
    is_known = any(known.signature == crash.signature for known in run.crashes)
    return is_known and (run.fatal_error is not None or not _is_second_time(run, crash))


def _as_known(run: PolicyState, crash: events.Crashed) -> KnownCrash:
    # A node that is slow to start may crash after the run has restarted without the others.
    attempt = run.first_attempt_of_job if crash.at_start else run.attempt
    return KnownCrash(crash.signature, attempt, crash.process, crash.node, crash.host)


def _is_second_time(run: PolicyState, crash: events.Crashed) -> bool:
    """Whether the exception came in an earlier attempt, or in the process that this replaced."""
    new = _as_known(run, crash)
    same = [known for known in run.crashes if known.signature == new.signature]
    if new.process == "template" and len({c.node for c in (*same, new)}) < run.node_pool.nodes:
        return False  # the fault lies with some nodes, whose workers then start without a template
    return any(
        known.attempt < new.attempt or (known.process, known.node) == (new.process, new.node)
        for known in same
    )


def _after_crash(run: PolicyState, crash: events.Crashed, limits: Limits) -> Decision:
    """A first crash calls for nothing: the loss of the process is answered like any other."""
    if not run.fatal_error and _is_second_time(run, crash):
        error = "The same exception came twice, so the run is not restarted again."
        if crash.process == "template":
            error += " With recovery.warm_start=off, workers start without a template."
        run = replace(run, fatal_error=f"{error}\n{crash.detail}")
    run = replace(run, crashes=(*run.crashes, _as_known(run, crash)))
    if run.fatal_error:
        return run, _give_up(run, run.fatal_error, _only_crashed_host(run), limits)
    return run, None


def _only_crashed_host(run: PolicyState) -> str | None:
    hosts = {crash.host for crash in run.crashes}
    return hosts.pop() if len(hosts) == 1 else None


def _give_up(run: PolicyState, error: str, suspect: str | None, limits: Limits) -> Finish:
    """A run moves once before it fails. An error that follows it is not the node's."""
    is_ending = run.phase in ("stopping", "vacating")
    may_move = limits.max_requeues and not (run.has_moved or is_ending)
    return Finish("failed", error, suspect if may_move else None)


def _with_new_budgets(run: PolicyState) -> PolicyState:
    return replace(
        run, restarts=0, requeues=0, saved_anew=False, failed_hosts=frozenset(), has_moved=False
    )


def _is_leaving(run: PolicyState) -> bool:
    """And has a try left at its last save."""
    return run.phase in ("stopping", "vacating") and not run.has_retried_save


def _replicas_go_on(failure: events.Failed, limits: Limits) -> bool:
    least = limits.min_replicas
    return bool(
        least and failure.healthy_replicas >= least and failure.cause not in _SHARED_BY_REPLICAS
    )


def _after_straggler(run: PolicyState, node: int) -> Decision:
    """By strikes: the node is still a last resort, and slowness that moves along stays there."""
    node_pool = run.node_pool.with_strikes(node, STRIKES)
    if node in node_pool.with_replacements().members:
        return run, None
    return replace(run, node_pool=node_pool, phase="growing"), Drain()


def _after_saving_to_move(run: PolicyState, drained: events.Drained, limits: Limits) -> Decision:
    before, after = len(run.node_pool.members), run.node_pool.with_replacements()
    if len(after.members) < before and not _is_enough(after, limits):
        if not drained.problem and limits.max_requeues:
            return _after_interruption(replace(run, interruption="a node ailed"), limits)
        # Leaving would lose the state, or end the run, and the node may yet hold out.
        node_pool = replace(run.node_pool, ailing=frozenset()).with_replacements()
        return replace(run, phase="training", node_pool=node_pool), Restart()
    rung: Rung = "spare" if len(after.members) == before else _resizing(before, len(after.members))
    restart = Restart(rung, keeps_replicas=limits.min_replicas is not None)
    return replace(run, phase="training", node_pool=after), restart


def _is_enough(node_pool: NodePool, limits: Limits) -> bool:
    least_nodes = limits.min_nodes or (1 if limits.min_replicas else node_pool.wanted)
    return len(node_pool.members) >= min(least_nodes, node_pool.wanted)


def _resizing(before: int, after: int) -> Rung:
    return "shrink" if after < before else "grow"


def _can_save_yet(run: PolicyState, failure: events.Failed, limits: Limits) -> bool:
    """A failure has come between a run and its last save, which a snapshot can still give."""
    is_whole = len(run.node_pool.with_replacements().members) >= len(run.node_pool.members)
    return _is_leaving(run) and is_whole and limits.has_snapshots and not failure.needs_new_job


def _after_node_news(
    run: PolicyState, news: events.NodeLost | events.NodeReturned, limits: Limits
) -> Decision:
    """If the node trains, its loss comes as a failure too."""
    node_pool = run.node_pool
    if isinstance(news, events.NodeLost):
        unfit = node_pool.unfit | ({news.node} if news.for_good else set())
        return replace(
            run, node_pool=replace(node_pool, lost=node_pool.lost | {news.node}, unfit=unfit)
        ), None
    node_pool = replace(node_pool, lost=node_pool.lost - {news.node})
    if run.phase == "training" and len(node_pool.with_replacements().members) > len(
        node_pool.members
    ):
        if limits.min_replicas:  # a replica starts there while the others train
            return replace(run, node_pool=node_pool.with_replacements()), None
        return replace(run, node_pool=node_pool, phase="growing"), Drain()
    return replace(run, node_pool=node_pool), None


def _after_failed_save(run: PolicyState, event: events.CheckpointFailed) -> Decision:
    run = replace(run, failed_saves=run.failed_saves + 1)
    if run.failed_saves < MAX_FAILED_SAVES:
        return run, None
    return run, Finish(
        "failed",
        f"{run.failed_saves} saves in a row failed, the last at step {event.step}: {event.reason}. "
        "Earlier checkpoints are intact. Make room or mend the file system, then resume.",
    )


def _after_failure(run: PolicyState, failure: events.Failed, limits: Limits) -> Decision:
    before, skip_step = run.node_pool, None
    is_too_small = failure.cause == "out_of_memory" and len(before.members) < before.wanted
    error = (failure.step, failure.signature) if failure.signature and not is_too_small else None
    host = None if failure.node is None or failure.cause == "node_lost" else failure.host
    is_repeat = error is not None and error == run.last_error
    suspect = None if is_repeat and host != run.last_error_host else host
    # An exit status or a signal says less than an exception, so such a death gets all restarts.
    if is_repeat and failure.cause != "worker_died":
        if failure.cause != "non_finite_loss":
            where = "" if _has_unknown_progress(run, limits) else " at one step"
            verdict = f"The same error came twice{where}.\n{failure.detail}"
            return _last_resort(run, failure, verdict, suspect, limits)
        is_hopeless = (
            run.last_skips[:1] == (failure.step + 1 - MAX_SKIPS_IN_A_ROW,)
            and len(run.last_skips) == MAX_SKIPS_IN_A_ROW
        )
        if is_hopeless or not limits.skip_non_finite:
            return run, Finish("failed", f"Training diverged twice at one step.\n{failure.detail}")
        skip_step = failure.step + 1
        run = replace(run, last_skips=(*run.last_skips, skip_step)[-MAX_SKIPS_IN_A_ROW:])
    if failure.step > run.highest_step or run.saved_anew:
        run = _with_new_budgets(run)
    has_failed_before = host in run.failed_hosts
    run = replace(
        run,
        failed_hosts=run.failed_hosts | {host} if host else run.failed_hosts,
        last_error_host=host if error else run.last_error_host,
    )
    node_pool = before
    if failure.node is not None and failure.cause in _BLAMED_ON_NODES:
        is_again = failure.step <= run.highest_step and failure.node in node_pool.strikes
        if failure.cause == "gpu_fault" and is_again:  # a third try there would only cost time
            without = replace(node_pool, ailing=node_pool.ailing | {failure.node})
            node_pool = without if _is_enough(without.with_replacements(), limits) else node_pool
        node_pool = node_pool.with_strikes(failure.node)
    highest = max(run.highest_step, failure.step)
    run = replace(
        run, highest_step=highest, last_error=error or run.last_error, node_pool=node_pool
    )
    after = node_pool.with_replacements()
    # This needs no budget: without a step in between, the healthy replicas only get fewer.
    if _replicas_go_on(failure, limits) and not is_too_small:
        return replace(run, node_pool=after), Restart("replica", keeps_replicas=True)
    can_stay = _is_enough(after, limits) and not (is_too_small or failure.needs_new_job)
    if can_stay and (skip_step or run.restarts < limits.max_restarts):
        restart = Restart(_rung(failure, before.members, after.members), skip_step)
        has_moved = run.has_moved or bool(host and failure.node not in after.members)
        return replace(
            run, restarts=run.restarts + 1, node_pool=after, has_moved=has_moved
        ), restart
    is_hopeless = is_repeat and can_stay  # the same nodes would only die in the same way
    if run.requeues < limits.max_requeues and not is_hopeless:
        if has_failed_before and (moved := _move_within_job(run, failure, limits)):
            return moved
        run = replace(run, phase="requeuing", requeues=run.requeues + 1)
        is_suspect = has_failed_before or run.requeues == limits.max_requeues
        return run, Requeue(host if is_suspect else None)
    tries = f"Gave up after {run.restarts} restart(s) and {run.requeues} requeue(s)"
    if not _has_unknown_progress(run, limits):
        tries += f" without getting past step {run.highest_step}"
    return _last_resort(run, failure, f"{tries}.\n{failure.detail}", suspect, limits)


def _last_resort(
    run: PolicyState, failure: events.Failed, error: str, suspect: str | None, limits: Limits
) -> Decision:
    """Tries other nodes if only the `suspect` host has shown the failure, and else gives up."""
    moved = _move_within_job(run, failure, limits) if suspect else None
    return moved or (run, _give_up(run, error, suspect, limits))


def _move_within_job(run: PolicyState, failure: events.Failed, limits: Limits) -> Decision | None:
    """One restart beyond the budget, without the failing node. None if that is not possible."""
    if run.has_moved or failure.node is None or failure.needs_new_job or not limits.max_restarts:
        return None
    after = replace(run.node_pool, ailing=run.node_pool.ailing | {failure.node}).with_replacements()
    if not _is_enough(after, limits):
        return None
    restart = Restart(_rung(failure, run.node_pool.members, after.members))
    return replace(run, restarts=run.restarts + 1, node_pool=after, has_moved=True), restart


def _rung(failure: events.Failed, before: tuple[int, ...], after: tuple[int, ...]) -> Rung:
    if failure.cause == "controller_lost":
        return "takeover"
    if len(after) != len(before):
        return _resizing(len(before), len(after))
    return "restart" if after == before else "spare"


def _has_unknown_progress(run: PolicyState, limits: Limits) -> bool:
    return limits.max_interruptions is not None and not run.has_loop


def _after_interruption(run: PolicyState, limits: Limits) -> Decision:
    if _has_unknown_progress(run, limits):
        if run.interruptions == limits.max_interruptions:
            return run, Finish(
                "failed",
                f"Gave up after {run.interruptions + 1} job(s) ended early ({run.interruption}), "
                "since the progress of code without a Loop cannot be seen. If it does go on from "
                "its own checkpoints, resume the run, and raise recovery.max_interruptions.",
            )
        # The code has lasted until its job ended, so its earlier failures are forgiven.
        run = replace(_with_new_budgets(run), last_error=None, crashes=())
        return replace(run, phase="requeuing", interruptions=run.interruptions + 1), Requeue()
    if run.saved_anew:
        return replace(_with_new_budgets(run), phase="requeuing"), Requeue()
    if run.requeues < limits.max_requeues:
        return replace(run, phase="requeuing", requeues=run.requeues + 1), Requeue()
    return run, Finish(
        "failed",
        f"Gave up after {run.requeues} requeue(s): each job ended ({run.interruption}) before it "
        "saved any progress. Raise the time limit or recovery.max_requeues, then resume.",
    )
