"""Finds the random generators that decide what a DataLoader yields, and gets and sets their state.

A state can be compared with `==`, and a part of one can be set by itself.
"""

import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy
import torch

GeneratorStates = dict[str, Any]

_LINKS = ("batch_sampler", "sampler", "dataset", "transform", "collate_fn", "data_collator")
_KINDS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)


class DataGenerators:
    """The process's global generators, and those that some objects hold as attributes.

    The objects are the given ones and their samplers, datasets and collators. An attribute `epoch`
    counts as a generator, since samplers seed themselves with it.
    """

    def __init__(self, **roots: object) -> None:
        self._owners: dict[str, object] = {}
        for name, root in roots.items():
            self._add(name, root)

    def _add(self, path: str, owner: object) -> None:
        if hasattr(owner, "__dict__") and not any(owner is o for o in self._owners.values()):
            self._owners[path] = owner
            for link in _LINKS:
                self._add(f"{path}.{link}", vars(owner).get(link))

    def get(self) -> GeneratorStates:
        return self.get_own() | {
            "python": random.getstate(),
            "numpy": pickle.dumps(numpy.random.get_state()),
            "torch": _pack(torch.default_generator),
        }

    def get_own(self) -> GeneratorStates:
        """The state without the global generators."""
        return {
            f"{path}.{name}": _pack(value)
            for path, owner in self._owners.items()
            for name, value in vars(owner).items()
            if issubclass(type(value), _KINDS)
            or (name == "generator" and value is None)  # it may be created on first use
            or (name == "epoch" and isinstance(value, int))
        }

    def set(self, states: Mapping[str, Any]) -> None:
        for key, state in states.items():
            path, _, name = key.rpartition(".")
            if key == "python":
                random.setstate(state)
            elif key == "numpy":
                numpy.random.set_state(pickle.loads(state))
            elif key == "torch":
                _unpack(state, torch.default_generator)
            elif path in self._owners:
                attributes = vars(self._owners[path])
                attributes[name] = _unpack(state, attributes.get(name))


def _pack(value: object) -> tuple[str | None, bytes]:
    """Return the device of a generator of torch, or else None, and the state."""
    if isinstance(value, torch.Generator):
        return str(value.device), value.get_state().numpy().tobytes()
    return None, pickle.dumps(value)


def _unpack(state: tuple[str | None, bytes], current: Any) -> Any:
    """Return the saved value. A generator is set in place, since others may refer to it."""
    device, content = state
    if device:
        generator = current if isinstance(current, torch.Generator) else torch.Generator(device)
        return generator.set_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    saved = pickle.loads(content)
    if type(saved) is not type(current) or not isinstance(saved, _KINDS):
        return saved
    if isinstance(saved, random.Random):
        current.setstate(saved.getstate())
    elif isinstance(saved, numpy.random.Generator):
        current.bit_generator.state = saved.bit_generator.state
    else:
        current.set_state(saved.get_state())
    return current
