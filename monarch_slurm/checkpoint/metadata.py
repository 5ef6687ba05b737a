"""Reads a checkpoint's `.metadata`, which is a pickle, without running any code from it."""

import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata

from monarch_slurm import compat
from monarch_slurm.errors import CheckpointError

METADATA_FILE = ".metadata"


class _Unpickler(pickle.Unpickler):
    """Builds only the plain records that torch.distributed.checkpoint describes tensors with."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in compat.checkpoint_metadata_globals():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def read_metadata(directory: Path) -> Metadata:
    """Raises CheckpointError if the file holds anything but torch's description of tensors."""
    with (directory / METADATA_FILE).open("rb") as file:
        try:
            content = _Unpickler(file).load()
            if not isinstance(content, Metadata):
                raise pickle.UnpicklingError(f"it holds a {type(content).__name__}")
        except OSError:
            raise
        except Exception as error:  # a pickle that is not sound may raise anything
            raise CheckpointError(
                f"{directory / METADATA_FILE} is not loaded: {error}. It is not as monarch-slurm "
                "wrote it, so use another checkpoint."
            ) from None
    return content


class Reader(dcp.StorageReader):
    """Storage that `load` can read a state from: a checkpoint on disk, or a memory snapshot."""

    name: str
    full_name: str
    """What messages call it, without and with its place."""
    metadata: Metadata
    """It is read by the constructor, since `dcp.load` would hide the reason for a failure."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


class CheckpointReader(Reader, dcp.FileSystemReader):
    """Reads a checkpoint's folder, and runs no code from it.

    torch's own reader would run the metadata's pickle. It loads tensors with `weights_only`.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.name, self.full_name = directory.name, str(directory)
        self.metadata = read_metadata(directory)
