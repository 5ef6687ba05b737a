"""The journal folded up to some point, so that only the events after it need be read.

A long run's digest is kept in its directory, by whoever reads the run and may write there. It is
only a cache: one that is absent, damaged or out of step with the journal is made anew.
"""

import contextlib
import json
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from monarch_slurm import journal
from monarch_slurm.event_lines import EVENT_TYPES
from monarch_slurm.events import Event
from monarch_slurm.report.accounts import TimeLedger
from monarch_slurm.report.history import Crash, Recovery, RunState
from monarch_slurm.rundir import FORMAT, RunDir, replace_file

CACHE_FILE = "digest.json"
_KEEP_AFTER_BYTES = 8 * 1024
CACHE_VERSION = 1
"""Raise this whenever the fields or the rules of the fold change, to retire old caches."""


@dataclass
class Digest:
    history: RunState = field(default_factory=lambda: RunState(journal.NOTHING))
    """Its record has the epoch and the length that were reached, but no entries."""
    ledger: TimeLedger = field(default_factory=TimeLedger)
    unkept_bytes: int = 0

    @classmethod
    def read(cls, rundir: RunDir) -> "Digest":
        try:
            kept = json.loads((rundir.path / CACHE_FILE).read_bytes(), object_hook=_decode)
            is_usable = kept["code"] == CACHE_VERSION and isinstance(kept["digest"], cls)
        except (OSError, ValueError, KeyError, TypeError):
            is_usable = False
        digest: Digest = kept["digest"] if is_usable else cls()
        digest.advance(rundir)
        return digest

    def advance(self, rundir: RunDir) -> list[tuple[int, Event]]:
        """Fold in what the journal has gained, and return it."""
        reached = self.history.record
        if is_anew := (record := journal.read_since(rundir, reached)) is None:
            vars(self).update(vars(Digest()))
        record = record or journal.read(rundir)
        for epoch, event in record.entries:
            self.history.apply(epoch, event)
            self.ledger.apply(event)
        self.history.record = replace(record, entries=[])
        self.unkept_bytes += record.bytes_read
        if self.unkept_bytes > _KEEP_AFTER_BYTES:
            self.unkept_bytes = 0
            kept = {"format": FORMAT, "code": CACHE_VERSION, "digest": _encode(self)}
            with contextlib.suppress(OSError):  # a reader need not be able to write
                replace_file(rundir.path / CACHE_FILE, json.dumps(kept).encode(), durable=False)
        return [entry for entry in record.entries if not is_anew or entry[0] > reached.epoch]


_CLASSES: dict[str, Any] = {
    **EVENT_TYPES,
    **{
        kind.__name__: kind
        for kind in (Crash, Digest, RunState, TimeLedger, Recovery, journal.Record)
    },
    "bytes": lambda items: bytes(items),
    "dict": lambda items: dict(items),
    "set": lambda items: set(items),
    "tuple": lambda items: tuple(items),
}


def _encode(value: Any) -> Any:
    """As JSON, which unlike a pickle is safe to read from someone else's run."""
    if is_dataclass(value):
        return {"is": type(value).__name__} | {k: _encode(v) for k, v in vars(value).items()}
    if isinstance(value, bytes | dict | set | tuple):
        items = [[*item] for item in value.items()] if isinstance(value, dict) else [*value]
        return {"is": type(value).__name__, "items": _encode(items)}
    return [*map(_encode, value)] if isinstance(value, list) else value


def _decode(values: dict[str, Any]) -> Any:
    return _CLASSES[values.pop("is")](**values) if "is" in values else values
