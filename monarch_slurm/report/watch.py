"""`status --watch`: the status, the nodes and the latest events, redrawn until the run ends."""

import contextlib
import shutil
import signal
import sys
import time
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from monarch_slurm.errors import SlurmError
from monarch_slurm.report import liveness
from monarch_slurm.report.digest import Digest
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import printable
from monarch_slurm.report.status import Status, read_status
from monarch_slurm.report.table import describe_health, format_rows, status_rows, status_table
from monarch_slurm.report.wording import narrate, progress_bar
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.commands import JobInfo

_REDRAW_SECONDS = 1
_PLAIN_SECONDS = 10
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 30
_RECENT_EVENTS = 100
_LEAST_EVENTS = 4
_SHED_IN_ORDER = ("controller", "requeues", "checkpoints", "stragglers", "time", "job", "GPUs")


class SparingQuestions:
    """Stands in for `ask_slurm`, and repeats the last answer for longer and longer."""

    def __init__(
        self,
        ask: Callable[[History], JobInfo | None] = liveness.ask_slurm,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ask, self._clock = ask, clock
        self._subject: object = None
        self._answer: JobInfo | SlurmError | None = None
        self._wait = self._expiry = 0.0

    def __call__(self, history: History) -> JobInfo | None:
        subject = (history.job_id, history.job_epoch)
        if subject != self._subject or self._clock() >= self._expiry:
            doubled = min(2 * self._wait, _LONGEST_WAIT_SECONDS)
            self._wait = doubled if subject == self._subject else _FIRST_WAIT_SECONDS
            try:
                self._answer = self._ask(history)
            except SlurmError as error:
                self._answer = error
            self._subject, self._expiry = subject, self._clock() + self._wait
        if isinstance(self._answer, SlurmError):
            raise SlurmError(str(self._answer))
        return self._answer


def statuses(rundir: RunDir, pause: float) -> Iterator[Status]:
    """Up to the run's last, or to one that shows a local run's process to be gone."""
    ask_slurm = SparingQuestions()
    while True:
        yield (status := read_status(rundir, ask_slurm=ask_slurm))
        if status.finished:
            return
        if status.state == "silent":
            history = Digest.read(rundir).history
            if not (history.finished or history.batch or liveness.owner_is_alive(rundir, history)):
                return
        time.sleep(pause)


def watch(rundir: RunDir, *, is_terminal: bool) -> Status:
    """Returns the last status, which it leaves on the screen as a plain table."""
    status = _watch_on_screen(rundir) if is_terminal else _watch_in_lines(rundir)
    print(printable(status_table(status)))
    return status


def _news(digest: Digest, rundir: RunDir) -> list[str]:
    return [line for _, event in digest.advance(rundir) if (line := narrate(event))]


def _watch_in_lines(rundir: RunDir) -> Status:
    digest, shown, shown_at = Digest.read(rundir), None, 0.0
    for status in statuses(rundir, _REDRAW_SECONDS):
        lines = _news(digest, rundir)
        standing = (status.state, status.waiting)
        is_due = status.state == "running" and time.monotonic() - shown_at > _PLAIN_SECONDS
        if (standing != shown or is_due) and not status.finished:
            rows = status_rows(status)
            names = ("step", "loss", "time left", "waiting")
            figures = [f"{name}: {rows[name]}" for name in names if name in rows]
            lines.append(", ".join([rows["state"], *figures]))
            shown, shown_at = standing, time.monotonic()
        for line in lines:
            print(printable(line), flush=True)
    return status


def _watch_on_screen(rundir: RunDir) -> Status:
    digest, recent = Digest(), deque[str](maxlen=_RECENT_EVENTS)
    with _whole_screen():
        for status in statuses(rundir, _REDRAW_SECONDS):
            recent += _news(digest, rundir)
            lines = frame(status, [*recent], *shutil.get_terminal_size())
            sys.stdout.write("\x1b[H" + "\x1b[K\n".join(lines) + "\x1b[J")
            sys.stdout.flush()
    return status


@contextlib.contextmanager
def _whole_screen() -> Iterator[None]:
    """The alternate screen, with no cursor. The terminal is given back on SIGTERM and Ctrl-Z."""

    def switch(is_on: bool) -> None:
        with contextlib.suppress(OSError), open(sys.stdout.fileno(), "w", closefd=False) as screen:
            screen.write("\x1b[?1049h\x1b[?25l" if is_on else "\x1b[?25h\x1b[?1049l")

    def suspend(*_: object) -> None:
        switch(False)
        signal.raise_signal(signal.SIGSTOP)
        switch(True)

    earlier = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
        signal.SIGTSTP: signal.signal(signal.SIGTSTP, suspend),
    }
    try:
        switch(True)
        yield
    finally:
        switch(False)
        for number, handler in earlier.items():
            signal.signal(number, handler)


def frame(status: Status, recent: Sequence[str], columns: int, height: int) -> list[str]:
    """At most `height` lines, each narrower than `columns`."""
    rows = status_rows(status)
    head = [f"{status.name}: {rows.pop('state')}"]
    if step := rows.pop("step", None):
        share = f" {status.step / status.steps:.0%}, step {step}"
        head.append(progress_bar(status.step, status.steps, min(columns - len(share) - 3, 60)))
        head[-1] += share
    if status.recoveries:
        latest = rows["recoveries"].splitlines()[-1]
        rows["recoveries"] = f"{len(status.recoveries)}, the last a {latest}"
    if status.health and len(status.health.nodes) <= height // 6:
        rows["GPUs"] = rows["GPUs"].split("\n")[0]  # each node has a line of its own below
        if not rows["GPUs"].startswith(("as read", f"{len(status.health.nodes)} nodes")):
            del rows["GPUs"]
    for name in _SHED_IN_ORDER:
        if len(head) + len(format_rows(rows).splitlines()) + _LEAST_EVENTS + 4 > height:
            rows.pop(name, None)
    lines = [*head, "", *format_rows(rows).splitlines()]
    room = height - len(lines)
    lines += _nodes(status, min(room - _LEAST_EVENTS - 2, room // 2))
    if recent and (room := height - len(lines) - 1) > 0:
        lines += ["", *(told.splitlines()[0] for told in recent[-room:])]
    return [_clipped(printable(line), columns - 1) for line in lines[:height]]


def _nodes(status: Status, room: int) -> list[str]:
    """Lost nodes first, then those whose GPUs most need a look."""
    workers = Counter(worker.host for worker in status.workers)
    health = status.health.nodes if status.health and workers else {}
    ordered = status.health.by_concern() if status.health and workers else []
    hosts = list(dict.fromkeys([*status.lost_nodes, *ordered, *workers]))
    if room < 2 or not hosts:
        return []
    shown = hosts if len(hosts) <= room else hosts[: room - 1]
    width = max(15, *map(len, shown)) + 2
    lines = [""]
    for host in shown:
        role = f"{workers[host]} worker(s)" if workers[host] else "spare"
        if host in status.lost_nodes:
            role = "lost"
        elif host in health:
            role += f", {describe_health(health[host])}"
        lines.append(host.ljust(width) + role)
    return lines + [f"({len(hosts) - len(shown)} more nodes)"] * (shown != hosts)


def _clipped(line: str, columns: int) -> str:
    line, used = line.replace("\t", " ").replace("\r", " "), 0
    for index, letter in enumerate(line):
        used += 2 if unicodedata.east_asian_width(letter) in "WF" else 1
        if used > columns:
            return line[:index]
    return line
