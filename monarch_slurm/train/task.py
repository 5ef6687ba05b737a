"""What is trained: the class that `run.task` names, and that the built-in language model is."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import default_collate

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.train.feed import BatchLoader, DatasetLoader


class Task:
    """Define `model`, `dataset` and `loss`. Each worker makes one, with no arguments.

    A class attribute is an option, which the recipe's `task` section can set.
    """

    recipe: Recipe

    def model(self) -> nn.Module:
        """Build it on the CPU, or on the meta device if you define `initialize` too."""
        raise NotImplementedError

    def dataset(self) -> Any:
        """Anything with `len` and indexing by number. It must be the same on every worker."""
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor | float]:
        """The mean over the micro-batch; or a dict of `loss` and metrics, which are means too.

        The entry `weight` says what the means are over, if that is not the number of samples.
        """
        raise NotImplementedError

    def validation_dataset(self) -> Any:
        """With None, the last `data.validation_fraction` of `dataset` is held out."""
        return None

    def collate(self, samples: Sequence[Any]) -> Any:
        """Make a micro-batch. Its tensors are then moved to the device."""
        return default_collate(list(samples))

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """The modules that are sharded, recomputed and compiled one by one."""
        return list(_layers(model))

    def initialize(self, model: nn.Module) -> None:
        """Called when a run starts afresh, after sharding: parameters may be DTensors."""

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        """With None, the recipe's AdamW. The recipe's schedule scales each group's own rate.

        It is called once more for each of `lr`, `weight_decay`, `eps`, `beta1` and `beta2` that
        the recipe sets, to see whether it uses that key. If not, the key replaces its value.
        """
        return None

    def state(self, model: nn.Module) -> Mapping[str, Tensor]:
        """More tensors to save and restore. Called once; change them in place, in `after_step`."""
        return {}

    def after_step(self, model: nn.Module, step: int) -> None:
        """Called after the optimizer's update."""

    # The rest is for the built-in language model, and may change.

    _casts_parameters = False
    """Whether the model runs on bf16 copies of its weights, with no need of autocast."""
    _uses_all_parameters = False
    """Whether every pass gives every parameter a gradient, so that no rank needs to check."""

    def _feed(self) -> BatchLoader:
        return DatasetLoader(self.recipe, self.dataset(), self.validation_dataset(), self.collate)

    def _split_layers(self, model: nn.Module, mesh: DeviceMesh) -> None:
        raise NotImplementedError

    def _throughput(self, samples_per_second: float, workers: int) -> dict[str, float]:
        return {"samples_per_second": samples_per_second}

    def _texts(self, model: nn.Module, device: torch.device) -> list[str]:
        return []


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost ModuleLists, but for single layers and mere containers."""
    for child in module.children():
        is_called = type(child).forward is not nn.Module.forward
        if isinstance(module, nn.ModuleList) and is_called and any(True for _ in child.children()):
            yield child
        else:
            yield from _layers(child)
