"""The sources that a recipe names, over all its phases, and their shares in each mixture."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

from monarch_slurm.data.gathering import data_identity, expand_patterns
from monarch_slurm.data.paths import error_context, unique_files
from monarch_slurm.data.shuffle import whole_shares
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe


@dataclass(frozen=True)
class SourceFiles:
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
    def identities(self) -> list[Hashable]:
        return [data_identity(path) for path in self.paths]

    @cached_property
    def by_identity(self) -> dict[Hashable, str]:
        return dict(zip(self.identities, self.paths, strict=True))


def resolve_sources(
    recipe: Recipe, key: str, allows_repeats: bool = False
) -> tuple[list[SourceFiles], dict[int, list[int]]]:
    """In order of appearance; and by its step, each later mixture's shares of those so far.

    `allows_repeats` is for a run that release 0.2.0 began, whose samples must stay as they were.
    """
    sources, later = _first_sources(recipe, key, allows_repeats), {}
    for step, phase in sorted(recipe.phases.items()):
        if not phase.mixture:
            continue
        key = f"phases.{step}.mixture"
        shares: dict[int, int] = {}
        for pattern, share in _shares(key, phase.mixture).items():
            with error_context(key):
                index = _place(
                    SourceFiles(key, pattern, _paths([pattern], allows_repeats), 0), sources
                )
            shares[index] = shares.get(index, 0) + share
        later[step] = [shares.get(index, 0) for index in range(len(sources))]
    return sources, later


def has_repeats(sources: list[SourceFiles]) -> bool:
    identities = [identity for source in sources for identity in source.identities]
    return len(set(identities)) < len(identities)


def _paths(patterns: list[str], allows_repeats: bool) -> list[str]:
    paths = expand_patterns(patterns)
    return paths if allows_repeats else unique_files(paths, data_identity)


def _first_sources(recipe: Recipe, key: str, allows_repeats: bool) -> list[SourceFiles]:
    data = recipe.data
    if not (data.mixture or data.files):
        raise InputError("data.files is empty. List the text files to train on, or globs of them.")
    if data.mixture and data.files:
        raise InputError("data.files and data.mixture are both set. Keep one: data.files=[].")
    shares = _shares(key, data.mixture)
    with error_context(key):
        sources = [
            SourceFiles(key, name, _paths([name], allows_repeats), share)
            for name, share in shares.items()
        ] or [SourceFiles(key, None, _paths(data.files, allows_repeats), 1)]
        if not allows_repeats:
            for index, source in enumerate(sources):
                _refuse_overlap(source, sources[:index], "Give each file to one source only.")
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


def _place(new: SourceFiles, sources: list[SourceFiles]) -> int:
    """Its index among the sources, to which it is added unless one has the same files."""
    same = [index for index, source in enumerate(sources) if source.identities == new.identities]
    if same:
        return next((index for index in same if sources[index].pattern == new.pattern), same[0])
    fix = "A phase names exactly that source's files, in its order, or none of them."
    _refuse_overlap(new, sources, fix)
    sources.append(new)
    return len(sources) - 1


def _refuse_overlap(new: SourceFiles, sources: list[SourceFiles], fix: str) -> None:
    for source in sources:
        if not source.by_identity.keys().isdisjoint(new.by_identity.keys()):
            shared = next(
                path for key, path in new.by_identity.items() if key in source.by_identity
            )
            raise InputError(
                f"{new.pattern} shares {shared} with {source.name}, so samples would repeat "
                f"and held-out text be trained on. {fix}"
            )
