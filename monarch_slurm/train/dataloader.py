"""Samples by number, and the randomness for them. Neither depends on what came before."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from monarch_slurm import compat
from monarch_slurm.data.sampler import shuffled_index
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.train.seeding import seed_randomness


class BatchLoader(Protocol):
    validation_count: int

    def start_mixtures_at(self, starts: Mapping[int, int]) -> None:
        """By the step of its phase, the number of each later mixture's first sample."""

    def training(self, numbers: Sequence[int]) -> Any:
        """The micro-batch of the samples with these numbers, counted from the start of the run."""

    def validation(self, numbers: Sequence[int]) -> Any: ...


class DatasetLoader:
    """Each epoch visits every sample of a map-style dataset once, in an order of its own."""

    def __init__(
        self, recipe: Recipe, dataset: Any, held_out: Any, collate: Callable[[list[Any]], Any]
    ) -> None:
        self._seed, self._dataset, self._collate = recipe.run.seed, dataset, collate
        self.per_epoch = _length("dataset", dataset)
        if held_out is None:
            fraction, total = recipe.data.validation_fraction, self.per_epoch
            self.per_epoch -= max(int(total * fraction), 1) if fraction else 0
            self._held_out, self._places = dataset, range(self.per_epoch, total)
        else:
            self._held_out, self._places = held_out, range(_length("validation_dataset", held_out))
        if not self.per_epoch:
            raise InputError("run.task: validation leaves no sample of dataset() to train on.")
        self.validation_count = len(self._places[: recipe.train.eval_samples])

    def start_mixtures_at(self, starts: Mapping[int, int]) -> None:
        """A dataset has no mixture."""

    def training(self, numbers: Sequence[int]) -> Any:
        samples = []
        for number in numbers:
            epoch, place = divmod(number, self.per_epoch)
            seed_randomness(self._seed, "sample", number)  # for augmentation
            samples.append(
                self._dataset[shuffled_index(place, self.per_epoch, f"{self._seed}/{epoch}")]
            )
        return self._collate(samples)

    def validation(self, numbers: Sequence[int]) -> Any:
        samples = []
        for number in numbers:
            seed_randomness(self._seed, "held out", number)
            place = self._places[number * len(self._places) // self.validation_count]
            samples.append(self._held_out[place])
        return self._collate(samples)


def _length(method: str, dataset: Any) -> int:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(
            f"run.task: {method}() gave a {type(dataset).__name__}. Exact recovery needs samples "
            "by index: give something with __len__ and __getitem__, not a loader or a stream."
        )
    if not len(dataset):
        raise InputError(f"run.task: {method}() has no samples.")
    return len(dataset)


def split_batch(
    batch: Sequence[int], shares: int, index: int, micro_batch: int | None
) -> list[Sequence[int]]:
    """One share's micro-batches. All get equally many, so some may be empty; never the first's."""
    largest = -(-len(batch) // shares)
    passes = -(-largest // (micro_batch or largest))
    return [_part(_part(batch, shares, index), passes, number) for number in range(passes)]


def _part(whole: Sequence[int], parts: int, index: int) -> Sequence[int]:
    first, end = (-(-place * len(whole) // parts) for place in (index, index + 1))
    return whole[first:end]


def to_device(batch: Any, device: torch.device) -> Any:
    """From pinned memory, as any other copy would make the host wait for the device."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        return (leaf.pin_memory() if leaf.is_cpu else leaf).to(device, non_blocking=True)

    return batch if device.type == "cpu" else compat.tree_map(move, batch)
