"""The process that kills what a host's procs leave running, and removes their shared memory.

`python -P -S reaper.py SOCKET FIRST_TAG`. It outlives a relay that is killed, which it learns from
the end of its standard input. It imports only the standard library, so that it starts at once.

A proc and all its descendants carry a tag: a number that is their soft RLIMIT_LOCKS. Linux has not
enforced that limit since 2.4, and a process inherits it through setsid, a double fork, exec and an
emptied environment. A segment is removed only on evidence that a tagged process created it.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import select
import signal
import socket
import struct
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

RLIMIT_LOCKS = 10
TAGS_PER_HOST = 2**24
EXIT_SECONDS = 5
"""How long a killed process may take to exit before the cleanup goes on without it."""

_SHM = "/dev/shm"
_POLL_SECONDS = 0.2
_BATCH_SECONDS = 0.02  # a DataLoader creates thousands of files a second
_WATCH_SECONDS = 60
_RETRY_SECONDS = 2
# Such files have random names and never pass between jobs, so a process that maps one owns it.
_PRIVATE_PREFIXES = ("nccl-", "rccl-", "sem.mp-")
_IN_CREATE = 0x100
_CREDENTIALS = struct.Struct("iII")
_libc = ctypes.CDLL(None)


def tag_of(pid: int) -> int | None:
    """Returns a process's tag, or None if it is gone or is not ours to inspect."""
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except (OSError, OverflowError):
        return None


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
    except OSError:
        return False
    # A process shows as a zombie while its other threads still hold its memory.
    return bool(fields) and (fields[0] != b"Z" or fields[17] != b"1")


class Processes:
    """Finds the processes that carry one of this host's tags."""

    def __init__(self, first_tag: int) -> None:
        self.tags = range(first_tag, first_tag + TAGS_PER_HOST)
        self.known: dict[int, int] = {}
        """Tags by pid. They are kept a moment after a death, to identify who created a segment."""

    def scan(self) -> dict[int, int]:
        """Returns the tag of each such process, by pid."""
        tags = {int(name): tag_of(int(name)) for name in os.listdir("/proc") if name.isdecimal()}
        return {pid: tag for pid, tag in tags.items() if tag is not None and tag in self.tags}

    def tag_of_creator(self, pid: int) -> int | None:
        if pid <= 0:  # The creator is unknown, or is in another pid namespace.
            return None
        if (tag := tag_of(pid)) is None:
            return self.known.get(pid)
        if tag not in self.tags:
            return None
        self.known[pid] = tag
        return tag

    def dead(self) -> list[int]:
        return [pid for pid, tag in self.known.items() if tag_of(pid) != tag]


class SharedFile(NamedTuple):
    """A file in /dev/shm."""

    name: str
    inode: int

    @property
    def creator(self) -> int:
        """The pid that torch puts into its files' names, or else 0."""
        library, _, rest = self.name.partition("_")
        pid = rest.partition("_")[0]
        return int(pid) if library == "torch" and pid.isdecimal() else 0

    def remove(self) -> bool:
        """Removes the file. Returns False, and keeps it, if a process has it open or mapped."""
        path = f"{_SHM}/{self.name}"
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return True
        try:
            found = os.fstat(descriptor)
            if (found.st_ino, found.st_uid) == (self.inode, os.geteuid()):
                try:  # the kernel grants this lease only to the file's sole user
                    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                except BlockingIOError:
                    return False
                except OSError:
                    pass  # leases are turned off
                with contextlib.suppress(OSError):
                    os.unlink(path)
        finally:
            os.close(descriptor)
        return True


class SysVSegment(NamedTuple):
    """A System V shared-memory segment, and the pid that created it."""

    id: int
    creator: int

    def remove(self) -> bool:
        """Removes the segment. Returns False, and keeps it, if a process is still attached."""
        if (attached := _sysv_segments().get(self)) == 0:
            _libc.shmctl(self.id, 0, None)  # IPC_RMID
        return not attached


Segment = SharedFile | SysVSegment


def _sysv_segments() -> dict[SysVSegment, int]:
    """Returns this user's segments, each with its number of attachments."""
    try:
        with open("/proc/sysvipc/shm") as table:
            rows = [line.split() for line in table][1:]
    except OSError:
        return {}
    ours = [row for row in rows if int(row[9]) == os.geteuid()]
    return {SysVSegment(int(row[1]), int(row[4])): int(row[6]) for row in ours}


@dataclass
class _NewFile:
    """A file with a private prefix, whose owner is looked for at growing intervals."""

    created: float
    next_look: float = 0.0


class Segments:
    """Works out which tag has created each new shared-memory segment."""

    def __init__(self, processes: Processes) -> None:
        self.owners: dict[Segment, int] = {}
        self._processes = processes
        self._new: dict[SharedFile, _NewFile] = {}
        self.events: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        """An inotify descriptor for /dev/shm, or -1 if the user already has too many of those."""
        _libc.inotify_add_watch(self.events, _SHM.encode(), _IN_CREATE)
        self._present: set[Segment] = {*_sysv_segments(), *_shared_files()}
        self._last_new: set[Segment] = set()

    def update(self) -> None:
        with contextlib.suppress(OSError):
            os.read(self.events, 2**21)  # inotify merges events, so they only serve to wake us
        present: set[Segment] = {*_sysv_segments(), *_shared_files()}
        new = present - self._present
        # A new segment is checked twice, since its creator may not have reported its pid yet.
        for segment in new | (self._last_new & present):
            if (tag := self._processes.tag_of_creator(segment.creator)) is not None:
                self.owners.setdefault(segment, tag)
        for gone in self._present - present:
            self.owners.pop(gone, None)
        self._present, self._last_new = present, new
        for segment in new:
            if isinstance(segment, SharedFile) and segment.name.startswith(_PRIVATE_PREFIXES):
                self._new[segment] = _NewFile(time.monotonic())
        self._find_mappers()

    def look_again(self) -> None:
        """Makes the next update look for the owners of all new files, even if not yet due."""
        for new in self._new.values():
            new.next_look = 0

    def note(self, file: SharedFile, tag: int) -> None:
        self.owners[file] = tag
        self._present.add(file)

    def _find_mappers(self) -> None:
        now, due = time.monotonic(), {}
        for file, new in list(self._new.items()):
            is_settled = file in self.owners or file not in self._present
            if is_settled or now - new.created > _WATCH_SECONDS:
                del self._new[file]
            elif new.next_look <= now:
                new.next_look = now + (now - new.created)
                due[file.inode] = file
        if due:
            for pid, tag in self._processes.scan().items():
                self.owners |= {due[inode]: tag for inode in _mapped_inodes(pid) if inode in due}


def _shared_files() -> list[SharedFile]:
    with contextlib.suppress(OSError), os.scandir(_SHM) as entries:
        return [SharedFile(entry.name, entry.inode()) for entry in entries]
    return []


def _mapped_inodes(pid: int) -> set[int]:
    """Returns the inodes of the files in /dev/shm that the process maps as shared memory."""
    folder = os.fsencode(f" {os.path.realpath(_SHM)}/")
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        rows = [line.split() for line in maps if folder in line]
        return {int(row[4]) for row in rows if row[1].endswith(b"s")}
    return set()


class Reaper:
    """The reaper's main loop. It takes messages of the form `VERB TAG ...` from `reaper_client`."""

    def __init__(self, inbox: socket.socket, first_tag: int) -> None:
        inbox.setblocking(False)
        self._inbox = inbox
        self._processes = Processes(first_tag)
        self._segments = Segments(self._processes)
        self._living: set[int] = set()
        self._ending: dict[int, tuple[float, list[int]]] = {}
        """For each ending tag, a deadline, and descriptors to close when we have finished."""
        self._ended: set[int] = set()
        self._retry_until = 0.0

    def serve(self) -> None:
        while not self._wait():
            self._step()
        self._step()
        for tag in {*self._living, *self._processes.scan().values()}:
            self._end(tag, [])
        while self._ending or self._is_retrying():
            self._step()
            time.sleep(0.002 if self._ending else _BATCH_SECONDS)

    def _wait(self) -> bool:
        """Waits until there is work. Returns True if the relay has gone."""
        poll = select.poll()
        for descriptor in (0, self._inbox.fileno()):
            poll.register(descriptor, select.POLLIN)
        ready = poll.poll(2 if self._ending else 1000 * _BATCH_SECONDS)
        if not (ready or self._ending):
            is_busy = self._living or self._is_retrying()
            if is_busy and self._segments.events >= 0:
                poll.register(self._segments.events, select.POLLIN)
            ready = poll.poll(1000 * _POLL_SECONDS if is_busy else None)
        return any(descriptor == 0 for descriptor, _ in ready)

    def _step(self) -> None:
        dead = self._processes.dead()  # Listed first, so the update sees all their segments.
        self._read_inbox()
        self._segments.update()
        for pid in dead:
            self._processes.known.pop(pid, None)
        finished = self._kill() if self._ending else []
        if finished:
            self._segments.update()
            self._ended.update(finished)
            self._retry_until = time.monotonic() + _RETRY_SECONDS
        if self._is_retrying():
            # A segment in use is tried again whenever a proc ends, since that may be its user.
            for segment, tag in list(self._segments.owners.items()):
                if tag in self._ended and segment.remove():
                    del self._segments.owners[segment]
        for tag in finished:
            for descriptor in self._ending.pop(tag)[1]:
                os.close(descriptor)

    def _is_retrying(self) -> bool:
        is_due = time.monotonic() < self._retry_until
        return is_due and not self._ended.isdisjoint(self._segments.owners.values())

    def _kill(self) -> list[int]:
        """Kills the processes of the tags that are ending. Returns the tags that have none left."""
        running = set()
        for _ in range(2):  # a process may fork and exit between the listing and our look at it
            for pid, tag in self._processes.scan().items():
                if tag in self._ending and tag_of(pid) == tag and _is_running(pid):
                    self._processes.known[pid] = tag
                    running.add(tag)
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGKILL)
        now = time.monotonic()
        return [tag for tag, (due, _) in self._ending.items() if tag not in running or now > due]

    def _end(self, tag: int, descriptors: list[int]) -> None:
        self._living.discard(tag)
        self._segments.look_again()
        self._ending.setdefault(tag, (time.monotonic() + EXIT_SECONDS, descriptors))

    def _read_inbox(self) -> None:
        while True:
            try:
                data, extras, _, _ = self._inbox.recvmsg(1024, 1024)
            except BlockingIOError:
                return
            attached = {kind: content for _, kind, content in extras}
            descriptors = list(memoryview(attached.get(socket.SCM_RIGHTS, b"")).cast("i"))
            # The socket has an abstract address, to which any user can send.
            if _CREDENTIALS.unpack(attached[socket.SCM_CREDENTIALS])[1] == os.getuid():
                match os.fsdecode(data).split(" ", 3):
                    case ["process", tag, pid]:
                        self._processes.known[int(pid)] = int(tag)
                        if int(tag) not in self._ended and int(tag) not in self._ending:
                            self._living.add(int(tag))
                    case ["file", tag, inode, name] if "/" not in name:
                        self._segments.note(SharedFile(name, int(inode)), int(tag))
                    case ["end", tag]:
                        self._end(int(tag), descriptors)
                        continue
            for descriptor in descriptors:
                os.close(descriptor)


if __name__ == "__main__":
    Reaper(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])).serve()
