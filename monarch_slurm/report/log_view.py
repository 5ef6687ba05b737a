"""The `logs` command's views: the ends of the logs, a live stream, and the first error."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.report.format import format_event, format_time
from monarch_slurm.run.reconcile import poll_status
from monarch_slurm.run.state import RunState, log_of_rank
from monarch_slurm.run.status import unrecorded_crashes
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.events import Event
from monarch_slurm.rundir.logs import GrowingLog, last_lines, rotated_path

_TAIL_LINES = 20
_RANKS_SHOWN = 8
_HOSTS_NAMED = 8
_FOLLOW_SECONDS = 0.3
_CHUNK_CHARACTERS = 64 * 1024


@dataclass(frozen=True)
class LogView:
    """The logs and events of a run, or of one rank or host. Each view yields lines of text."""

    rundir: RunDir
    run_state: RunState
    rank: int | None = None
    host: str | None = None

    @classmethod
    def of(cls, rundir: RunDir, rank: int | None, host: str | None) -> "LogView":
        """Select logs. Raises InputError if they are private, or if the host is unknown."""
        if rundir.logs.is_dir() and not os.access(rundir.logs, os.R_OK | os.X_OK):
            raise InputError(
                f"{rundir.logs} is private to the run's owner, as logs may quote its arguments and "
                "variables. `monarch-slurm status` shows the run's error."
            )
        run_state = RunState.read(rundir)
        return cls(rundir, run_state, rank, None if host is None else _known_host(run_state, host))

    def ends(self) -> Iterator[str]:
        """Yield the ends of the logs and then the events. For one rank, yield its whole log."""
        if self.rank is not None:
            yield from self._whole_log(self._logs()[0])
            return
        yield from self._tails(self._logs())
        yield "==> journal <==\n"
        yield from self._event_lines(self.run_state.record.entries)

    def follow(self) -> Iterator[str]:
        """Yield the ends of the logs, and then whatever is added, until the run ends."""
        rundir = self.rundir
        is_whole_run = self.rank is None and self.host is None
        paths = [rundir.controller_log, rundir.output_log] if is_whole_run else self._logs()
        logs = {path: GrowingLog(path) for path in paths}
        followed = RunState()
        if self.rank is None:
            yield from self._tails(paths)
            yield "==> journal <==\n"
            yield from [*self._event_lines(followed.update(rundir))][-_TAIL_LINES:]
        else:
            yield from (f"{line}\n" for line in last_lines(paths[0], _TAIL_LINES))
        for _ in poll_status(rundir, _FOLLOW_SECONDS):
            for path, log in logs.items():
                is_tagged = self.rank is not None or path == rundir.output_log
                for line in log.new_lines().splitlines(keepends=True):
                    yield line if is_tagged else f"[{path.stem}] {line}"
            if self.rank is None:
                yield from self._event_lines(followed.update(rundir))

    def first_error(self) -> Iterator[str]:
        """Yield the first error of the latest launch that had one, and then what followed it.

        The failures that it set off on other ranks are absent: the controller does not record them.
        """
        errors = self._errors()
        if not errors:
            whose = f"Rank {self.rank}" if self.rank is not None else self.host or "The run"
            yield f"{whose} has had no error.\n"
            return
        (first, text), (last, last_text) = errors[0], errors[-1]
        step = f", after step {first.step}" if isinstance(first, events.Failed) else ""
        yield f"The first error, at {format_time(first.time)}{step}:\n{text}\n"
        rank = first.rank if isinstance(first, events.Failed) else None
        if rank is not None and (path := self._rank_log(rank)).exists():
            yield f"Its log is {path}\n"
        if later := sum(not isinstance(event, events.Finished) for event, _ in errors[1:]):
            yield f"\n{later} more followed.\n"
        if last is not first and (isinstance(last, events.Finished) or last_text != text):
            what = "The run failed" if isinstance(last, events.Finished) else "The latest"
            rest = last_text.replace(text, "").strip() or "With that error."
            yield f"\n{what}, at {format_time(last.time)}:\n{rest}\n"
        # A crash is a fault in our own code, so it is shown whatever came before and after it.
        crashes = {e.signature: e for e, _ in errors if isinstance(e, events.Crashed)}
        shown = first.signature if isinstance(first, events.Crashed) else None
        for crash in crashes.values():
            if crash.signature != shown and crash.traceback not in last_text:
                yield f"\nAlso, at {format_time(crash.time)}:\n{crash.detail}\n"

    def _errors(self) -> list[tuple[Event, str]]:
        """Return the errors of the latest launch that had any, each with its text."""
        errors: list[tuple[Event, str]] = []
        is_new_launch = False
        recorded = [event for _, event in self.run_state.record.entries]
        tracebacks: dict[str, str] = {}
        for event in (*recorded, *unrecorded_crashes(self.rundir, self.run_state)):
            is_new_launch |= isinstance(event, events.Launched)
            if isinstance(event, events.Crashed):
                if event.traceback:
                    tracebacks[event.signature] = event.traceback
                elif self.host:  # The traceback is in the event of another host.
                    event = replace(event, traceback=tracebacks.get(event.signature, ""))
            elif errors and _follows_from_crash(event, tracebacks):
                continue
            if (text := _error_text(event)) and self._concerns(event):
                if is_new_launch:
                    errors, is_new_launch = [], False
                errors.append((event, text))
        return errors

    def _concerns(self, event: Event) -> bool:
        if self.rank is not None:
            return getattr(event, "rank", None) == self.rank
        return self.host is None or self.host in _hosts_of(event)

    def _event_lines(self, entries: list[tuple[int, Event]]) -> Iterator[str]:
        for _, event in entries:
            if self._concerns(event) and (line := format_event(event)):
                yield f"{line}\n"

    def _tails(self, paths: list[Path]) -> Iterator[str]:
        for path in paths:
            if lines := last_lines(path, _TAIL_LINES):
                yield "\n".join([f"==> logs/{path.name} <==", *lines, "", ""])

    def _whole_log(self, path: Path) -> Iterator[str]:
        if not (parts := [part for part in (rotated_path(path), path) if part.exists()]):
            raise InputError(f"Rank {self.rank} has written no log in {self.rundir.logs}.")
        for part in parts:
            with part.open(errors="replace") as log:
                while chunk := log.read(_CHUNK_CHARACTERS):
                    yield chunk + log.readline(_CHUNK_CHARACTERS)

    def _rank_log(self, rank: int) -> Path:
        return log_of_rank(self.rundir, self.run_state.last_generation, rank)

    def _logs(self) -> list[Path]:
        rundir, run_state = self.rundir, self.run_state
        if self.rank is not None:
            path, generation = self._rank_log(self.rank), run_state.last_generation
            workers = sum(map(len, generation.pids)) if generation else self.rank + 1
            if not (path.exists() or 0 <= self.rank < workers):
                raise InputError(f"Rank {self.rank} has written no log in {rundir.logs}.")
            return [path]
        if self.host is not None:
            return self._host_logs()
        failed_rank = run_state.last_failure.rank if run_state.last_failure else None
        paths = [
            *map(rundir.agent_log, range(_RANKS_SHOWN)),
            rundir.controller_log,
            rundir.trackers_log,
            rundir.rank_log(0, "program"),
            *map(rundir.rank_log, sorted({*range(_RANKS_SHOWN), failed_rank or 0})),
            *sorted(rundir.logs.glob("replica*.log"))[:_RANKS_SHOWN],
        ]
        if run_state.launch and not run_state.launch.steps:
            paths.append(rundir.output_log)
        if run_state.job_id and not run_state.recoveries and not run_state.generations:
            paths.append(rundir.job_log(run_state.job_id))  # Later it only repeats the events.
        return paths

    def _host_logs(self) -> list[Path]:
        """Return the logs of the host's agent, and of the ranks that it ran last."""
        rundir, paths = self.rundir, list[Path]()
        for _, event in self.run_state.record.entries:
            if self.host not in _hosts_of(event):
                continue
            if isinstance(event, events.GenerationStarted):
                nodes = zip(event.nodes, event.hosts, strict=False)
                paths = [rundir.agent_log(node) for node, host in nodes if host == self.host]
                places = zip(event.hosts, event.pids, strict=True)
                hosts = [host for host, pids in places for _ in pids]
                ranks = [rank for rank, host in enumerate(hosts) if host == self.host]
                label = "program" if event.guest == "program" else "rank"
                paths += [log_of_rank(rundir, event, rank, label) for rank in ranks]
            elif isinstance(event, events.NodeLost | events.NodeAiling) and not paths:
                paths = [rundir.agent_log(event.node)]
        controller = self.run_state.controller
        paths += [rundir.controller_log] if controller and controller.host == self.host else []
        return list(dict.fromkeys(paths))


def _hosts_of(event: Event) -> list[str]:
    if isinstance(event, events.GenerationStarted):
        return event.hosts
    host = None if isinstance(event, events.Launched) else getattr(event, "host", None)
    return [host] if host else []


def _known_host(run_state: RunState, given: str) -> str:
    """Find the run's host that `given` names, in any letter case, with or without its domain."""
    entries = run_state.record.entries
    hosts = dict.fromkeys(host for _, event in entries for host in _hosts_of(event))
    for simplify in (str, str.lower, lambda name: name.lower().partition(".")[0]):
        if len(found := [host for host in hosts if simplify(host) == simplify(given)]) == 1:
            return found[0]
    named = ", ".join([*hosts][:_HOSTS_NAMED]) + (", ..." if len(hosts) > _HOSTS_NAMED else "")
    raise InputError(f"The run has not worked on {given}. Its hosts: {named or 'none yet'}.")


def _follows_from_crash(event: Event, signatures: Iterable[str]) -> bool:
    """True if the event is a failure caused by one of these crashes, whose signature it quotes."""
    return isinstance(event, events.Failed) and any(known in event.detail for known in signatures)


def _error_text(event: Event) -> str | None:
    match event:
        case events.Failed(detail=text) | events.Aborted(error=text):
            return text
        case events.Crashed() if event.traceback:
            return event.detail
        case events.CheckpointFailed():
            return f"Could not save step {event.step}: {event.reason}"
        case events.ReplicaNotStarted():
            return f"Replica {event.replica} did not start: {event.reason}"
        case events.Finished(state="failed"):
            return event.error
    return None
