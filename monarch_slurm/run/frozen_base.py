"""Identifies the frozen base of a LoRA run, and notices when it has changed or gone.

Checkpoints hold only the adapters, so every start and every export reads the base from its source.
The launch records a checksum of each file. A file is read for its checksum again only if its size,
inode or times have changed. Those times include the ctime, which a writer cannot set back.
"""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from monarch_slurm.data.checksums import checksums_of, stamp_of
from monarch_slurm.data.hub import fetch
from monarch_slurm.errors import InputError

_ENTRY_FILES = ("config.json", "model.safetensors", "model.safetensors.index.json")
"""These files decide which weights are read, so a new one of them is a change too."""


class BaseFile(NamedTuple):
    """The digest of a file's content, and the `stamp_of` its status when that was computed."""

    digest: str
    stamp: str


@dataclass(frozen=True)
class FrozenBase:
    """Where a run's base is, and what its files held when the run began."""

    source: str
    """The value of `model.init_from`."""
    folder: str
    files: dict[str, BaseFile]

    @classmethod
    def record(cls, source: str, folder: Path, weight_files: Iterable[str]) -> "FrozenBase":
        """Compute the checksums of the weights in `folder`, to which `source` was fetched."""
        return cls(source, str(folder), _read(folder, _stamps(folder, weight_files)))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "FrozenBase":
        files = {name: BaseFile(*file) for name, file in values["files"].items()}
        return cls(values["source"], values["folder"], files)

    @property
    def on_hub(self) -> tuple[str, str] | None:
        """The hub name and the commit that it led to, or None if the base is a local folder."""
        name, folder = self.source.partition("@")[0], Path(self.folder)
        is_cached = folder.parent.match(f"models--{name.replace('/', '--')}/snapshots")
        return (name, folder.name) if is_cached else None

    @property
    def digests(self) -> dict[str, str]:
        return {name: file.digest for name, file in self.files.items()}

    def find(self, source: str, key: str = "model.init_from") -> "FrozenBase":
        """Find this same base under `source`, which the user gave as `key`, or raise InputError.

        The hub name that the run began with leads to the commit that it began with. That is
        downloaded again if the cache has lost it, and otherwise no network is needed. A relative
        path may lead to another folder by now, if the user has moved the whole project.
        """
        wanted = "@".join(self.on_hub) if self.on_hub and source == self.source else source
        is_whole = self.files.keys() <= _stamps(Path(self.folder), self.files).keys()
        may_be_elsewhere, found = self.on_hub or os.path.isdir(os.path.expanduser(source)), self
        if source != self.source or (may_be_elsewhere and not is_whole):
            found = replace(self, source=source, folder=str(fetch(key, wanted, [*self.files])))
        return replace(found, files=found.files | found.verify(found.suspects(found.stamps())))

    def stamps(self) -> dict[str, str]:
        """The present stamp of each file. Raise InputError if a file has gone or been added."""
        stamps = _stamps(Path(self.folder), self.files)
        if missing := sorted(self.files.keys() - stamps.keys()):
            raise self._error(f"lacks {missing[0]}" if os.path.isdir(self.folder) else "is missing")
        if added := sorted(stamps.keys() - self.files.keys()):
            raise self._error(f"has changed: {added[0]} is new")
        return stamps

    def suspects(self, stamps: dict[str, str]) -> list[str]:
        """The files that may have been written to since their checksums were computed."""
        return [name for name, file in self.files.items() if file.stamp != stamps[name]]

    def verify(self, names: Iterable[str]) -> dict[str, BaseFile]:
        """Read these files, and return their new records. Raise InputError if one has changed."""
        found = _read(Path(self.folder), names)
        for name, file in found.items():
            if file.digest != self.files[name].digest:
                raise self._error(f"has changed: {name} has other content")
        return found

    def require_unchanged_since(self, stamps: dict[str, str]) -> None:
        """Raise InputError if a file was written to after `stamps` were taken."""
        if self.stamps() != stamps:
            raise self._error("changed while it was read")

    def _error(self, problem: str) -> InputError:
        download = " `resume` downloads missing files again." if self.on_hub else ""
        return InputError(
            f"The frozen base model in {self.folder} {problem}. The run's checkpoints hold only "
            "LoRA adapters, which need the base that they were trained on. Restore it, or name an "
            "unchanged copy: `resume` takes model.init_from=COPY, and `checkpoint export` takes "
            f"--base COPY.{download}"
        )


def _stamps(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The stamps of those of these files, and of the entry files, that exist."""
    stamps = {}
    for name in sorted({*names, *_ENTRY_FILES}):
        # On NFS, only opening a file makes its status current.
        with contextlib.suppress(FileNotFoundError), (folder / name).open("rb") as file:
            stamps[name] = stamp_of(os.fstat(file.fileno()))
    return stamps


def _read(folder: Path, names: Iterable[str]) -> dict[str, BaseFile]:
    paths = {name: str(folder / name) for name in names}
    found = zip(paths, checksums_of([*paths.values()]), strict=True)
    return {name: BaseFile(checksums.digest, checksums.stamp) for name, checksums in found}
