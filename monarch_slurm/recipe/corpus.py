"""Finds a recipe's data files, and recognises them again later."""

import glob
import hashlib
import os
from dataclasses import dataclass

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe

# A file beyond 16 MiB is recognised by its size and by this many blocks, spread evenly over it.
_BLOCKS = 64
_BLOCK_BYTES = 256 * 1024

_NOT_TEXT = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ\0": "xz",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
}


@dataclass(frozen=True)
class Corpus:
    files: list[str]
    sizes: list[int]
    fingerprint: str
    """Of the content and its order, not of the names: data may move."""


def find_corpus(recipe: Recipe) -> Corpus:
    if not recipe.data.files:
        raise InputError("data.files is empty. List the text files to train on, or globs of them.")
    files = [path for pattern in recipe.data.files for path in _expand(pattern)]
    corpus = describe_files(list(dict.fromkeys(files)))
    seq_len = recipe.model.seq_len
    total = sum(corpus.sizes)
    if total - validation_bytes(recipe, total) <= seq_len:
        raise InputError(
            f"data.files holds {total} bytes, which after validation is too few for one sample of "
            f"model.seq_len ({seq_len}) + 1. Add data, or lower model.seq_len or "
            "data.validation_fraction."
        )
    return corpus


def validation_bytes(recipe: Recipe, total: int) -> int:
    fraction = recipe.data.validation_fraction
    return max(int(total * fraction), recipe.model.seq_len + 1) if fraction else 0


def describe_files(files: list[str]) -> Corpus:
    digest = hashlib.sha256()
    sizes = []
    for path in files:
        try:
            with open(path, "rb") as file:
                _require_text(path, file.read(8))
                size = os.fstat(file.fileno()).st_size
                digest.update(size.to_bytes(8, "little"))
                stride = max(_BLOCK_BYTES, size // _BLOCKS)
                for offset in range(0, size, stride):
                    digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
        except OSError as error:
            raise InputError(f"data.files: cannot read {path}: {error.strerror}.") from None
        sizes.append(size)
    return Corpus(files, sizes, digest.hexdigest())


def _require_text(path: str, head: bytes) -> None:
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"data.files: {path} is a {kind} file. Unpack it to plain text first.")


def _expand(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        raise InputError(f"data.files: {pattern} is a directory. Name its files: {pattern}/*.txt.")
    # The folders that exist are names, even where they hold a character such as `[`.
    folder = pattern
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    matches = glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True)
    files = sorted(path for path in matches if os.path.isfile(path))
    if not files:
        fix = "Write a list as [a.txt, b.txt]." if "," in pattern else "Check the path."
        raise InputError(f"data.files: no file matches {pattern}. {fix}")
    if not any(os.path.getsize(path) for path in files):
        raise InputError(f"data.files: {pattern} is empty. Fill it, or take it off the list.")
    return files
