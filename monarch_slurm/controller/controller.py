"""The controller's loop: it notices what happens, asks the policy, and does what it says."""

import contextlib
import gc
import time
from dataclasses import replace
from queue import Empty, SimpleQueue

from monarch_slurm import actor
from monarch_slurm.actor import MeshFailure
from monarch_slurm.controller import diagnosis
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.monitors.gpu_health import GpuHealthMonitor
from monarch_slurm.controller.monitors.hangs import HangMonitor
from monarch_slurm.controller.monitors.membership import MembershipMonitor
from monarch_slurm.controller.monitors.preemption import TerminationMonitor
from monarch_slurm.controller.replica_generation import ReplicaGeneration
from monarch_slurm.controller.trainer_generation import TrainerGeneration
from monarch_slurm.controller.user_generation import (
    ProgramGeneration,
    ScriptGeneration,
    UserGeneration,
)
from monarch_slurm.recovery import policy
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import clock, events
from monarch_slurm.rundir.events import Event
from monarch_slurm.rundir.outage import wait_for_filesystem
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.signals import SignalRecorder
from monarch_slurm.worker.agent_side import EXIT_SECONDS

_TICK_SECONDS = 0.2
_STUCK_SECONDS = 900
"""If this loop stands still for so long, the agents replace the controller."""
_PEER_SECONDS = 3
"""How long other nodes have to show an error too, before it is put down to one node."""
_DRAINING = ("stopping", "vacating", "growing")
_UNFIT = {
    "gpu_not_freed": "its GPU memory was not freed",
    "gpu_missing": "it lacks GPUs",
    "failed_check": "it failed the quick check",
    "failed_read": "it misread a checkpoint",
}


class Controller:
    def __init__(
        self,
        setting: ControllerContext,
        authority: JournalOwner,
        history: RunState,
        job: SlurmJob | None,
        signals: SignalRecorder,
    ) -> None:
        self._setting = setting
        self._rundir = setting.rundir
        self._recovery = setting.stored.recipe.recovery
        self._authority = authority
        self._endings = TerminationMonitor(setting, authority, history, job, signals)
        self._is_recovering = history.has_restarted_in_job
        assert history.job_epoch is not None
        self._attendance = MembershipMonitor(
            setting, authority, job, history.job_epoch, is_first=not self._is_recovering
        )
        self._health = GpuHealthMonitor(setting)
        self._progress = self._rundir.read_progress()
        self._number = history.generations
        self._checked_at = time.monotonic()
        self._generation: Generation
        actor.unhandled_fault_hook = self._note_failure
        self._start_generation()

    def run(self) -> None:
        """Returns when the run has finished or is requeued."""
        while True:
            self._setting.hub.beat_until = time.monotonic() + _STUCK_SECONDS
            event = self._next_event()
            self._publish_progress()
            action = self._record(event) if event else None
            if isinstance(action, policy.Drain):
                self._generation.draining = True
                # After a restart there may be a snapshot, which is worth waiting for.
                if not (self._generation.is_working or self._is_recovering):
                    action = self._record(events.Drained(step=self._progress.step))
            if isinstance(action, policy.Restart):
                self._restart(action)
            elif isinstance(action, policy.Requeue | policy.Finish):
                self._end_generation(patience=1)
                self._authority.finish_or_requeue(action)
                return

    def _restart(self, action: policy.Restart) -> None:
        known = self._setting.known
        self._generation.leave_workers_to_successor()
        for node in self._end_generation(EXIT_SECONDS, keeps_replicas=action.keeps_replicas):
            self._condemn(node, "its workers did not exit when they were killed")
        if not action.keeps_replicas:
            wait_for_filesystem(
                self._rundir
            )  # else the new workers would fail too, and use up the restarts
        if action.skip_step:
            self._record(events.BatchSkipped(step=action.skip_step))
            known.skipped_steps.add(action.skip_step)
        self._record(events.Restarted(rung=action.rung))
        self._number, self._is_recovering = self._number + 1, True
        known.faults += action.rung != "regroup"
        self._start_generation(follows_failure=action.rung != "regroup")

    def _condemn(self, node: int, reason: str) -> None:
        host = self._setting.hub.names[node]
        self._record(events.NodeLost(node=node, host=host, reason=reason, for_good=True))

    def _start_generation(self, *, follows_failure: bool = True) -> None:
        self._authority.journal.require_current()
        # New ones, so that late news of the last generation is inert.
        self._inbox: SimpleQueue[Event | None] = SimpleQueue()
        self._failures: list[tuple[float, MeshFailure]] = []
        self._losses: list[events.NodeLost] = []
        recipe = self._setting.stored.recipe
        guest = ScriptGeneration if recipe.run.script else ProgramGeneration
        trainer = ReplicaGeneration if recipe.has_separate_replicas else TrainerGeneration
        kind = guest if recipe.run.runs_user_code else trainer
        node_pool = self._authority.standing.node_pool
        self._generation = kind(self._number, self._setting, node_pool, self._inbox.put)
        self._generation.draining = self._authority.standing.phase in _DRAINING
        self._generation.follows_failure = follows_failure
        self._watchdog = HangMonitor(self._setting, self._generation, self._would_hang_end_run)
        self._generation.start()

    def _would_hang_end_run(self) -> bool:
        step = self._generation.step or self._progress.step
        return self._authority.would_give_up(events.Failed(cause="hang", step=step, detail=""))

    def _end_generation(self, patience: float, *, keeps_replicas: bool = False) -> list[int]:
        """Returns the nodes on which workers live on."""
        stuck = self._generation.abandon(patience, keeps_replicas=keeps_replicas)
        self._setting.hub.relay.output.flush()
        while not self._inbox.empty():
            event = self._inbox.get()
            if isinstance(event, events.CheckpointCommitted):
                self._record(event)
        return stuck

    def _record(self, event: Event) -> policy.Action | None:
        generation, known = self._generation, self._setting.known
        match event:
            case events.CheckpointCommitted():
                known.save_seconds.append(event.seconds)
            case events.NodeLost():
                self._losses.append(event)
            case events.Failed() | events.Drained():
                event = replace(event, training_seconds=self._progress.training_seconds)
        if isinstance(event, events.Failed):
            event = generation.assess(replace(event, step=event.step or self._progress.step))
            known.last_hang = event if event.waited else known.last_hang
            if event.cause in _UNFIT and event.node is not None and event.host:
                self._condemn(event.node, _UNFIT[event.cause])
        action = self._authority.record(event)
        has_reseated = isinstance(event, events.NodeReturned | events.ReplicaNotStarted)
        if has_reseated and self._setting.stored.recipe.min_live_replicas:
            generation.node_pool = self._authority.standing.node_pool
        if isinstance(event, events.GenerationStarted):
            generation.record_conditions()
        if isinstance(event, events.TrainingResumed):
            generation.note_first_step()  # it reads the recovery's length from the journal
            gc.collect()  # the last generation's stores close with it, and nothing waits for us now
        return action

    def _note_failure(self, failure: MeshFailure) -> None:
        generation = self._generation
        if failure.mesh_name.startswith(f"{generation.name}-") and not generation.excuses(failure):
            self._failures.append((time.monotonic(), failure))
            self._inbox.put(None)

    def _next_event(self) -> Event | None:
        if news := self._attendance.next_event():
            return news
        with contextlib.suppress(Empty):
            # A steady flow of news, as of quick saves, must not keep the checks below from running.
            patience = self._checked_at + _TICK_SECONDS - time.monotonic()
            if patience > 0 and (event := self._inbox.get(timeout=patience)):
                return self._doubt(event) if isinstance(event, events.Completed) else event
        try:
            return self._check()
        finally:
            self._checked_at = time.monotonic()

    def _check(self) -> Event | None:
        self._authority.journal.require_current()
        generation, endings = self._generation, self._endings
        self._authority.journal.flush()
        self._take_save_request()
        is_leaving = self._authority.standing.phase in ("vacating", "stopping")
        return (
            endings.request()
            or endings.signal(generation)
            or self._crash()
            or self._attendance.next_event()
            or self._failure()
            or endings.deadline(generation, is_leaving=is_leaving)
            or self._watchdog.check()
            or self._health.next_event(generation)
        )

    def _crash(self) -> Event | None:
        """Records all new crash reports but the last, which it returns for the loop to answer."""
        crashes = self._authority.unrecorded_crashes()
        for crash in crashes[:-1]:
            self._record(crash)
        return crashes[-1] if crashes else None

    def _take_save_request(self) -> None:
        known = self._setting.known
        if self._generation.leases and self._rundir.requested("save", known.launch_epoch):
            known.owes_save = True
            with contextlib.suppress(OSError):
                self._rundir.withdraw("save", known.launch_epoch)

    def _doubt(self, completed: events.Completed) -> Event:
        """The user's code may exit with status 0 because Slurm has signalled it too."""
        if not isinstance(self._generation, UserGeneration):
            return completed
        if self._generation.draining:
            return events.Drained(step=self._generation.step)
        if interruption := self._endings.signal(self._generation):
            self._inbox.put(completed)
        return interruption or completed

    def _failure(self) -> Event | None:
        generation, current = self._generation, self._failures.copy()
        failures = [failure for _, failure in current]
        lost = self._lost_member()
        failed: Event
        # A program hears of a lost node itself, and may go on without it.
        if lost and (failures or not generation.outlives(lost.node)):
            failed = diagnosis.node_failure(lost, generation, self._recovery.heartbeat_timeout)
        elif failures:
            # A rank that lost a peer may be heard up to a heartbeat timeout before the loss itself.
            is_early = time.monotonic() - current[0][0] < self._recovery.heartbeat_timeout + 2
            if is_early and all(diagnosis.is_victim(failure, generation) for failure in failures):
                return None
            failed = diagnosis.first_cause(failures, generation)
            if time.monotonic() - current[0][0] < _PEER_SECONDS and self._needs_peers(failed):
                return None
        else:
            return None
        return failed

    def _needs_peers(self, failed: Event) -> bool:
        """Whether an error has come again on one node, and the others may be about to raise it."""
        if not (isinstance(failed, events.Failed) and failed.signature and failed.node is not None):
            return False
        error = (failed.step or self._progress.step, failed.signature)
        return error == self._authority.standing.last_error and len({*self._generation.members}) > 1

    def _lost_member(self) -> events.NodeLost | None:
        """Since this generation began, or just after its members were chosen."""
        node_pool, names = self._authority.standing.node_pool, self._setting.hub.names
        earlier = [
            events.NodeLost(node=node, host=names.get(node, "?"), reason="it had just been lost")
            for node in node_pool.lost | node_pool.unfit
        ]
        return next(
            (loss for loss in (*self._losses, *earlier) if self._generation.uses(loss.node)),
            None,
        )

    def _publish_progress(self) -> None:
        leases = self._generation.leases
        known, now = self._progress, clock.now()
        latest = leases.position.as_progress(now) if leases else replace(known, time=now)
        changed = (latest.step, latest.validation_loss) != (known.step, known.validation_loss)
        if changed or not 0 <= now - known.time < 0.75:
            self._progress = latest
            with contextlib.suppress(OSError):
                self._rundir.write_progress(self._progress)
