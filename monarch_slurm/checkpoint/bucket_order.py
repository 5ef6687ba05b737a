"""Saves and restores the order of DDP's gradient buckets, which decides how its sums round."""

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel

from monarch_slurm import compat


class BucketOrder:
    """Gives a resumed DistributedDataParallel the gradient buckets that it had before.

    After its first backward pass, DDP rebuilds its buckets in the order in which the gradients
    came. A gradient's place in a bucket decides the order of its sum over the ranks, and so its
    rounding. We record that order, and on a resume replay the first passes with gradients of zero.
    """

    def __init__(self, ddp: DistributedDataParallel, names: Mapping[Parameter, str]) -> None:
        self._ddp = ddp
        self._is_sparse = compat.ddp_rebucketed_parameters(ddp)
        self._names = {parameter: names[parameter] for parameter in self._is_sparse}
        self._passes: list[list[str]] = []
        self._current_pass: list[str] = []
        # With a static graph, the first pass only counts the gradients.
        self._passes_needed = 2 if ddp.static_graph else 1
        self._hooks = [ddp.register_forward_pre_hook(self._before_forward)]
        self._hooks += [p.register_post_accumulate_grad_hook(self._note) for p in self._names]
        self._is_reducing = False

    @classmethod
    def of_all_wrappers(cls, names: Mapping[Parameter, str]) -> dict[str, "BucketOrder"]:
        """Make one for each DDP around these parameters, keyed by its first parameter's name.

        They are found through `gc`, since scripts often register only the module inside the
        wrapper.
        """
        orders = {}
        for found in gc.get_objects():
            if issubclass(type(found), DistributedDataParallel):
                parameters = [*compat.ddp_rebucketed_parameters(found)]
                if parameters and all(parameter in names for parameter in parameters):
                    orders[names[parameters[0]]] = cls(found, names)
        return dict(sorted(orders.items()))

    def state_dict(self) -> dict[str, Any]:
        self._end_pass()
        return {
            "parameters": [*self._names.values()],
            "static_graph": self._ddp.static_graph,
            "passes": self._passes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replay the saved passes. Call it on all ranks before other loads, as it runs hooks."""
        if state | {"passes": []} != self.state_dict():
            return  # the script has been changed, so its sums differ anyway
        parameters = {name: parameter for parameter, name in self._names.items()}
        gradients = {parameter: parameter.grad for parameter in self._names}
        for order in state["passes"]:
            self._replay([parameters[name] for name in order])
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        self._passes = state["passes"]
        self._end_pass()

    def _replay(self, order: list[Parameter]) -> None:
        def produce_gradients(_: torch.Tensor) -> None:
            for parameter in order:
                zeros = torch.zeros_like(parameter)
                parameter.backward(zeros.to_sparse(1) if self._is_sparse[parameter] else zeros)

        for parameter in self._names:
            parameter.grad = None
        start = torch.zeros((), device=order[0].device, requires_grad=True)
        start.register_hook(produce_gradients)
        with torch.enable_grad():
            compat.ddp_forward_without_module(self._ddp, start.clone()).backward()

    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._end_pass()
            self._is_reducing = self._ddp.require_backward_grad_sync

    def _note(self, parameter: Parameter) -> None:
        if self._is_reducing:
            self._current_pass.append(self._names[parameter])

    def _end_pass(self) -> None:
        order, self._current_pass = self._current_pass, []
        if not self._ddp.static_graph:  # only a static graph may repeat or omit a parameter
            order = [*dict.fromkeys(order)] if len({*order}) == len(self._names) else []
        if order:
            self._passes.append(order)
        if len(self._passes) == self._passes_needed:
            self._is_reducing = False
            while self._hooks:
                self._hooks.pop().remove()
