"""The sources that a recipe names, over all its phases, and their shares in each mixture."""

import os
import sys
from dataclasses import dataclass
from functools import cached_property

from monarch_slurm.data.gathering import expand
from monarch_slurm.data.paths import blaming
from monarch_slurm.data.shuffle import whole_shares
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe


@dataclass(frozen=True)
class Wanted:
    key: str
    """The recipe key that names it first."""
    pattern: str | None
    paths: list[str]
    share: int
    """In the first mixture."""

    @property
    def name(self) -> str:
        return f"{self.key}: {self.pattern}" if self.pattern else self.key

    @cached_property
    def real_paths(self) -> list[str]:
        return [os.path.realpath(path) for path in self.paths]


def wanted_sources(recipe: Recipe, key: str) -> tuple[list[Wanted], dict[int, list[int]]]:
    """In order of appearance; and by its step, each later mixture's shares of those so far."""
    sources, later = _first_sources(recipe, key), {}
    for step, phase in sorted(recipe.phases.items()):
        if not phase.mixture:
            continue
        key = f"phases.{step}.mixture"
        shares: dict[int, int] = {}
        for pattern, share in _shares(key, phase.mixture).items():
            with blaming(key):
                index = _place(Wanted(key, pattern, expand([pattern]), 0), sources)
            shares[index] = shares.get(index, 0) + share
        later[step] = [shares.get(index, 0) for index in range(len(sources))]
    return sources, later


def _first_sources(recipe: Recipe, key: str) -> list[Wanted]:
    data = recipe.data
    if not (data.mixture or data.files):
        raise InputError("data.files is empty. List the text files to train on, or globs of them.")
    if data.mixture and data.files:
        raise InputError("data.files and data.mixture are both set. Keep one: data.files=[].")
    shares = _shares(key, data.mixture)
    with blaming(key):
        mixed = [Wanted(key, name, expand([name]), share) for name, share in shares.items()]
        sources = mixed or [Wanted(key, None, expand(data.files), 1)]
    seen: list[Wanted] = []
    for source in sources:
        try:
            _place(source, seen)
        except InputError as overlap:  # only a warning, as runs that began so must resume
            print(f"warning: {key}: {overlap}", file=sys.stderr)
    return sources


def _shares(key: str, mixture: dict[str, float | None]) -> dict[str, int]:
    weights = []
    for pattern, weight in mixture.items():
        if weight is None or not 0 < weight < float("inf"):
            raise InputError(
                f"{key}: the weight of {pattern} must be above 0, and is {weight}. "
                "To leave the source out, give it null."
            )
        weights.append(weight)
    return dict(zip(mixture, whole_shares(weights), strict=True))


def _place(new: Wanted, sources: list[Wanted]) -> int:
    """Its index among the sources, to which it is added unless one has the same files."""
    same = [index for index, source in enumerate(sources) if source.real_paths == new.real_paths]
    if same:
        return next((index for index in same if sources[index].pattern == new.pattern), same[0])
    for source in sources:
        if shared := {*source.real_paths} & {*new.real_paths}:
            raise InputError(
                f"{new.pattern} shares {min(shared)} with {source.name}, but is not the same "
                "source, so samples would repeat and held-out text be trained on. Name exactly "
                "that source's files, in its order, or none of them."
            )
    sources.append(new)
    return len(sources) - 1
