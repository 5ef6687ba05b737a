"""Saves random state: the process's own, and what torchdata's StatefulDataLoader leaves out.

By itself that loader keeps its position. But its workers start their random numbers again, a
sampler from torch shuffles anew, a DistributedSampler forgets its epoch, and making the iterator
draws from the script's generators.
"""

import contextlib
import gc
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils.data import DistributedSampler

from monarch_slurm import compat

RandomState = tuple[Any, ...]


def get_random_state() -> RandomState:
    """The state of the global generators of Python, NumPy, torch and the current GPU."""
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_gpu


def set_random_state(state: RandomState) -> None:
    """Put back what `get_random_state` returned."""
    python, of_numpy, on_cpu, on_gpu = state
    random.setstate(python)
    numpy.random.set_state(of_numpy)
    torch.set_rng_state(on_cpu)
    if on_gpu is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(on_gpu)


def is_stateful_loader(value: object) -> bool:
    """Whether this is a StatefulDataLoader. It does not import torchdata."""
    module = sys.modules.get("torchdata.stateful_dataloader")
    return module is not None and issubclass(type(value), module.StatefulDataLoader)


class ExactLoader:
    """Wraps a StatefulDataLoader's state, so that it resumes with exactly the same batches."""

    def __init__(self, key: str, loader: Any) -> None:
        _require_no_iterator(key, loader)
        self._key, self._loader = key, loader
        samplers = (loader.sampler, getattr(loader.batch_sampler, "sampler", None))
        self._sampler = next((s for s in samplers if isinstance(s, DistributedSampler)), None)
        self._sampler_epoch: int | None = None
        """The sampler's epoch, as set by `set_epoch`, when the current epoch began."""
        self._generators = [
            generator
            for owner in (loader, *samplers)
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator)
        ]
        self._epoch_start: tuple[RandomState, list[torch.Tensor], bool] | None = None
        """The random state from which this epoch began, and whether it had new workers."""
        self._unused_state: dict[str, Any] = {}
        """The loaded state, which is kept here until the script makes an iterator."""
        loader.worker_init_fn = partial(_init_worker, loader.worker_init_fn)
        compat.wrap_loader_epoch_starts(loader, self._starting_epoch)

    def state_dict(self) -> dict[str, Any]:
        if compat.loader_iterator(self._loader) is None:
            return self._unused_state  # the loader's `state_dict` would create an iterator
        return {
            "position": self._loader.state_dict(),
            "epoch_start": self._epoch_start,
            "sampler_epoch": self._sampler_epoch,
            "generators": [generator.get_state() for generator in self._generators],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unused_state = state
        if state:
            self._loader.load_state_dict(state["position"])

    def require_unread(self) -> None:
        """Raise if a batch was taken before its step, as a save would count it as trained on."""
        if compat.loader_has_given_batch(self._loader):
            raise ValueError(
                f"A batch was taken from {self._key} before its step began, so a restart would "
                f"skip one. Take it in the loop, or write `zip(loop.steps(...), {self._key})` in "
                "that order."
            )

    @contextlib.contextmanager
    def _starting_epoch(self, has_new_workers: bool) -> Iterator[None]:
        """Record a new epoch's random state, or start a resumed epoch under its saved one."""
        resumed, self._unused_state = self._unused_state, {}
        if self._sampler is not None:
            _resume_epoch(self._sampler, resumed)
            self._sampler_epoch = self._sampler.epoch
        before = get_random_state()
        if not resumed.get("epoch_start"):
            self._epoch_start = before, [g.get_state() for g in self._generators], has_new_workers
            yield
            return
        self._epoch_start = random_state, generators, had_new_workers = resumed["epoch_start"]
        self._set_random_state(random_state, generators)
        own_generator = self._loader.generator
        if not had_new_workers:  # the original epoch drew no seed for new workers
            self._loader.generator = torch.Generator()
        try:
            yield
        finally:
            self._loader.generator = own_generator
            self._set_random_state(before, resumed["generators"])

    def _set_random_state(self, of_process: RandomState, generators: list[torch.Tensor]) -> None:
        set_random_state(of_process)
        for generator, state in zip(self._generators, generators, strict=False):
            generator.set_state(state)


def _resume_epoch(sampler: DistributedSampler[Any], resumed: dict[str, Any]) -> None:
    """Set the saved epoch, and offset the epochs of a script that counts from 0 again."""
    epoch = resumed.get("sampler_epoch")
    if epoch is None or compat.loader_state_is_exhausted(resumed["position"]):
        return
    set_epoch, behind = sampler.set_epoch, max(epoch - sampler.epoch, 0)
    set_epoch(epoch)
    if behind:
        vars(sampler)["set_epoch"] = lambda epoch: set_epoch(epoch + behind)


def _require_no_iterator(key: str, loader: Any) -> None:
    """Drop an iterator that the script has finished with, and refuse one that it still holds."""
    if compat.loader_iterator(loader) is None:
        return
    iterator = weakref.ref(compat.loader_iterator(loader))
    compat.drop_loader_iterator(loader)
    gc.collect()
    if iterator() is not None:
        raise ValueError(
            f"An iterator over {key} exists already, and after a restart it would give the data "
            f"from the beginning. Let the loop make it, as in `zip(loop.steps(...), {key})`."
        )


def _init_worker(scripts_init: Callable[[int], None] | None, worker: int) -> None:
    if scripts_init:
        scripts_init(worker)
    compat.extend_loader_worker_state(_pack_random_state, _unpack_random_state)


def _pack_random_state() -> bytes:
    python, of_numpy, on_cpu, _ = get_random_state()
    return pickle.dumps((python, of_numpy, on_cpu.numpy()))


def _unpack_random_state(packed: bytes) -> None:
    python, of_numpy, on_cpu = pickle.loads(packed)
    set_random_state((python, of_numpy, torch.tensor(on_cpu), None))
