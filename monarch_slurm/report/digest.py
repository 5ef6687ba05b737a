"""The journal folded up to some point, so that only the events after it need be read.

A long run's digest is kept in its directory, by whoever reads the run and may write there. It is
only a cache: one that is absent, damaged or out of step with the journal is made anew.
"""

import contextlib
import json
import zlib
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from monarch_slurm import events, journal
from monarch_slurm.errors import NewerFormatError
from monarch_slurm.events import Event
from monarch_slurm.report import accounts, history
from monarch_slurm.report.accounts import Ledger
from monarch_slurm.report.history import History, Recovery
from monarch_slurm.rundir import FORMAT, RunDir, replace_file

FILE_NAME = "digest.json"
_KEEP_AFTER_BYTES = 8 * 1024
_MARK_BYTES = 128
_FOLDING_CODE = (__file__, accounts.__file__, events.__file__, history.__file__)
_CODE_VERSION = zlib.crc32(b"".join(Path(source).read_bytes() for source in _FOLDING_CODE))
"""Changes with the code that folds, so that no one has to remember to raise a number."""


@dataclass
class Digest:
    history: History = field(default_factory=lambda: History(journal.Record([], 0, 0)))
    """Its record has the epoch and the length that were reached, but no entries."""
    ledger: Ledger = field(default_factory=Ledger)
    mark: str = ""
    """The last bytes that were folded, by which the journal is known to be the same one."""
    unkept_bytes: int = 0

    @classmethod
    def read(cls, rundir: RunDir) -> "Digest":
        try:
            kept = json.loads((rundir.path / FILE_NAME).read_bytes(), object_hook=_decode)
            is_usable = kept["code"] == _CODE_VERSION and isinstance(kept["digest"], cls)
        except (OSError, ValueError, KeyError, TypeError):
            is_usable = False
        digest: Digest = kept["digest"] if is_usable else cls()
        digest.advance(rundir)
        return digest

    def advance(self, rundir: RunDir) -> list[tuple[int, Event]]:
        """Fold in what the journal has gained, and return it."""
        reached = self.history.record
        added = self._fold(rundir)
        if added is None:
            vars(self).update(vars(Digest()))
            added = [entry for entry in self._fold(rundir) or () if entry[0] > reached.epoch]
        if self.unkept_bytes > _KEEP_AFTER_BYTES:
            self.unkept_bytes = 0
            kept = {"format": FORMAT, "code": _CODE_VERSION, "digest": _encode(self)}
            with contextlib.suppress(OSError):  # a reader need not be able to write
                replace_file(rundir.path / FILE_NAME, json.dumps(kept).encode(), durable=False)
        return added

    def _fold(self, rundir: RunDir) -> list[tuple[int, Event]] | None:
        """None if what was folded no longer stands, as when its writer had been deposed."""
        reached, mark = self.history.record, self.mark.encode("latin-1")
        epochs = [epoch for epoch in journal._epochs(rundir) if epoch >= reached.epoch]
        if reached.epoch and reached.epoch not in epochs:
            return None if journal._epochs(rundir) else []  # the file system may be away
        parts: list[tuple[int, int, bytes]] = []
        seal = None
        for epoch in reversed(epochs):
            with journal._path(rundir, epoch).open("rb") as file:
                header = journal._parse(file.readline())
                if header.get("format", journal.FORMAT) > journal.FORMAT:
                    raise NewerFormatError(file.name, header["format"], journal.FORMAT)
                start = reached.length if epoch == reached.epoch else 0
                overlap = mark if start else b""
                file.seek(start - len(overlap))
                is_cut = seal is not None and seal < start
                if is_cut or file.read(len(overlap)) != overlap:
                    return None
                content = file.read(-1 if seal is None else seal - start)
            parts.append((epoch, start, content[: content.rfind(b"\n") + 1]))
            seal = header.get("previous_length")
        added = []
        for epoch, start, content in reversed(parts):
            for line in content.split(b"\n")[:-1]:
                if event := journal._event(journal._parse(line)):
                    self.history.apply(epoch, event)
                    self.ledger.apply(event)
                    added.append((epoch, event))
            self.history.record = journal.Record([], epoch, start + len(content))
            self.mark = ((mark if start else b"") + content)[-_MARK_BYTES:].decode("latin-1")
            self.unkept_bytes += len(content)
        return added


_CLASSES: dict[str, Any] = {
    **journal._EVENT_TYPES,
    **{kind.__name__: kind for kind in (Digest, History, Ledger, Recovery, journal.Record)},
    "dict": lambda items: dict(items),
    "set": lambda items: set(items),
    "tuple": lambda items: tuple(items),
}


def _encode(value: Any) -> Any:
    """As JSON, which unlike a pickle is safe to read from someone else's run."""
    if is_dataclass(value):
        return {"is": type(value).__name__} | {k: _encode(v) for k, v in vars(value).items()}
    if isinstance(value, dict | set | tuple):
        items = [[*item] for item in value.items()] if isinstance(value, dict) else [*value]
        return {"is": type(value).__name__, "items": _encode(items)}
    return [*map(_encode, value)] if isinstance(value, list) else value


def _decode(values: dict[str, Any]) -> Any:
    return _CLASSES[values.pop("is")](**values) if "is" in values else values
