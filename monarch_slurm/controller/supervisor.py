"""The controller's loop: it notices what happens, asks the policy, and does what it says."""

import contextlib
import math
import signal
import time
from queue import Empty, SimpleQueue

from monarch_slurm import actor, events, policy
from monarch_slurm.actor import MeshFailure, desk
from monarch_slurm.controller import diagnosis
from monarch_slurm.controller.authority import Authority, pending_request
from monarch_slurm.controller.deadline import REQUEUE_SECONDS, JobClock, save_margin
from monarch_slurm.controller.generation import Generation, Setting
from monarch_slurm.controller.guests import GuestGeneration, ProgramGeneration, ScriptGeneration
from monarch_slurm.controller.training import TrainingGeneration
from monarch_slurm.events import Event
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import tail
from monarch_slurm.rundir import Progress
from monarch_slurm.slurm.job import Job
from monarch_slurm.slurm.signals import NotedSignals

STARTUP_SECONDS = 600
_TICK_SECONDS = 0.1


class Supervisor:
    def __init__(
        self,
        setting: Setting,
        authority: Authority,
        history: History,
        job: Job | None,
        signals: NotedSignals,
    ) -> None:
        self._setting = setting
        self._rundir = setting.rundir
        self._recovery = setting.stored.recipe.recovery
        self._authority = authority
        self._history = history
        self._job = job
        self._clock = JobClock(job) if job else None
        self._signals = signals
        self._save_seconds = list(history.save_seconds)
        self._inbox: SimpleQueue[Event] = SimpleQueue()
        self._failures: list[tuple[float, MeshFailure]] = []
        self._noticed: set[object] = set()
        self._progress = self._rundir.read_progress()
        self._number = history.generations
        self._generation: Generation
        self._paused_at = -math.inf
        actor.unhandled_fault_hook = self._note_failure
        self._start_generation()

    def run(self) -> None:
        """Returns when the run has finished or is requeued."""
        while True:
            event = self._next_event()
            self._publish_progress()
            action = self._record(event) if event else None
            if isinstance(action, policy.Drain):
                self._generation.draining = True
                if not self._generation.is_working:
                    action = self._record(events.Drained(step=self._progress.step))
            if isinstance(action, policy.Restart):
                self._end_generation()
                self._record(events.Restarted())
                self._number += 1
                self._start_generation()
            elif isinstance(action, policy.Requeue | policy.Finish):
                self._end_generation()
                self._authority.conclude(action)
                return

    def _start_generation(self) -> None:
        self._authority.journal.require_current()
        self._inbox = SimpleQueue()  # so that late news of the last generation is inert
        self._failures = []
        run = self._setting.stored.recipe.run
        kind = (
            ScriptGeneration
            if run.script
            else ProgramGeneration
            if run.program
            else TrainingGeneration
        )
        self._generation = kind(
            self._number, self._setting, bool(self._save_seconds), self._inbox.put
        )
        self._generation.start()

    def _end_generation(self) -> None:
        self._generation.abandon()
        self._setting.hub.relay.output.flush()
        while not self._inbox.empty():
            if isinstance(
                event := self._inbox.get(), events.CheckpointCommitted | events.Progressed
            ):
                self._record(event)

    def _record(self, event: Event) -> policy.Action | None:
        if isinstance(event, events.CheckpointCommitted):
            self._save_seconds.append(event.seconds)
        return self._authority.record(event)

    def _note_failure(self, failure: MeshFailure) -> None:
        generation = self._generation
        if failure.mesh_name.startswith(f"{generation.name}-") and not generation.excuses(failure):
            self._failures.append((time.monotonic(), failure))

    def _next_event(self) -> Event | None:
        with contextlib.suppress(Empty):
            event = self._inbox.get(timeout=_TICK_SECONDS)
            return self._doubt(event) if isinstance(event, events.Completed) else event
        self._authority.journal.require_current()
        return (
            self._request() or self._signal() or self._failure() or self._deadline() or self._hang()
        )

    def _doubt(self, completed: events.Completed) -> Event:
        """The user's code may exit with status 0 because Slurm has signalled it too."""
        if not isinstance(self._generation, GuestGeneration):
            return completed
        if self._generation.draining:
            return events.Drained(step=self._generation.step)
        if interruption := self._signal():
            self._inbox.put(completed)
        return interruption or completed

    def _is_news(self, matter: object) -> bool:
        is_new = matter not in self._noticed
        self._noticed.add(matter)
        return is_new

    def _request(self) -> Event | None:
        request = pending_request(self._rundir, self._history.launch_epoch)
        return request if request and self._is_news(type(request)) else None

    def _signal(self) -> Event | None:
        assert self._history.job_epoch is not None
        asked_to_vacate = self._rundir.requested("vacate", self._history.job_epoch)
        number = self._signals.take()
        if not (number or (asked_to_vacate and self._is_news("vacate"))):
            return None
        # The save begins now, since a busy slurmctld could use up the grace time.
        self._generation.was_signalled |= number == signal.SIGTERM
        self._generation.draining = True
        info = self._clock.refresh() if self._clock else None
        ending = self._job.ending(info) if self._job and info else None
        return self._interruption(ending or events.Interrupted(cause="signal"))

    def _interruption(self, event: Event) -> Event | None:
        if not isinstance(event, events.Interrupted):
            return event
        if not self._is_news("interruption"):
            return None
        can_come_back = self._history.batch or self._job is None
        return event if can_come_back else events.StopRequested()

    def _failure(self) -> Event | None:
        current = self._failures.copy()
        if not current:
            return None
        failures = [failure for _, failure in current]
        # A rank that lost a peer may be heard up to a heartbeat timeout before the loss itself.
        waited = time.monotonic() - current[0][0]
        if all(map(diagnosis.is_echo, failures)) and waited < self._recovery.heartbeat_timeout + 2:
            return None
        if losses := self._setting.hub.losses():  # a program may have been the one to notice
            failures.append(MeshFailure("", (), losses[0].name, losses[0].reason, host_lost=True))
        generation = self._generation
        # An error of the code's own may follow each save, and so prove nothing.
        is_external = any(f.host_lost or (f.exit_status or 0) < 0 for f in failures)
        if is_external and generation.has_saved_by_itself():
            self._record(events.Progressed())
        return diagnosis.first_cause(failures, self._rundir, generation.step, generation.label)

    def _deadline(self) -> Event | None:
        if self._clock is None:
            return None
        seconds_left = self._clock.seconds_left()
        if self._generation.draining:
            if seconds_left > REQUEUE_SECONDS:
                return None
            return events.Drained(step=self._generation.step, problem="The job ran out of time.")
        leases = self._generation.leases
        margin = save_margin(
            self._save_seconds, leases.longest_pause if leases else 0, self._clock.time_limit
        )
        if seconds_left > margin:
            return None
        self._clock.refresh()  # the limit may have been raised
        if self._clock.seconds_left() > margin + 2:
            return None
        return self._interruption(events.Interrupted(cause="time_limit"))

    def _hang(self) -> Event | None:
        if desk.anyone_paused():
            self._paused_at = time.monotonic()
        leases = self._generation.leases
        silence = self._generation.unled_silence()
        if silence is None:
            silence = time.monotonic() - (leases.heard_at if leases else self._generation.began)
            limit = self._hang_limit()
        else:
            limit = self._recovery.hang_timeout or math.inf
        if min(silence, time.monotonic() - self._paused_at) < limit:
            return None
        step = self._generation.step
        if missing := self._setting.hub.missing():
            log = tail(self._rundir.agent_log(missing[0]))
            detail = f"The agents of nodes {missing} did not join in {limit:.0f} s.{log}"
            return events.Failed(cause="node_lost", step=step, detail=detail)
        detail = f"No progress for {limit:.0f} s. If that is normal, raise recovery.hang_timeout."
        return events.Failed(cause="hang", step=step, detail=detail)

    def _hang_limit(self) -> float:
        leases = self._generation.leases
        limit = self._recovery.hang_timeout or max(
            STARTUP_SECONDS, 10 * (leases.longest_pause if leases else 0)
        )
        if leases is None or leases.position.step == leases.first_step:
            limit = max(limit, STARTUP_SECONDS)
        elif leases.is_saving:
            limit += 3 * max(self._save_seconds, default=STARTUP_SECONDS)
        return limit

    def _publish_progress(self) -> None:
        leases = self._generation.leases
        source = leases.position if leases else self._progress
        known = self._progress
        now = time.time()
        changed = (source.step, source.validation_loss) != (known.step, known.validation_loss)
        if changed or not 0 <= now - known.time < 0.9:
            self._progress = Progress(
                time=now,
                step=source.step,
                loss=source.loss,
                validation_loss=source.validation_loss,
                training_seconds=source.training_seconds,
            )
            with contextlib.suppress(OSError):
                self._rundir.write_progress(self._progress)
