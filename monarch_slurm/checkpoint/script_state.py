"""Turns the objects that a script gives to `Loop` into tensors for a checkpoint, and back.

Besides their state dicts, an exact resume needs the random state, gradients that have been
accumulated but not applied, and the order of DDP's gradient buckets.
"""

import gc
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.tensor import DTensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from monarch_slurm import compat
from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.dataloader_state import (
    ExactLoader,
    RandomState,
    get_random_state,
    is_stateful_loader,
    set_random_state,
)
from monarch_slurm.checkpoint.staging import StatePath, Tensors, is_saved_by, local_shard
from monarch_slurm.checkpoint.storage import Reader
from monarch_slurm.errors import NewerFormatError

FORMAT = 2
_PER_RANK = "per_rank"
_GRADIENTS = "accumulated gradients"
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_checkpoint_wrapped_module)\.")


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


class ScriptState:
    """One rank's share of a script's state.

    Modules and optimizers are saved by parameter name, and load at any layout. All else is pickled
    for each rank, with its random state. torch's `get_optimizer_state_dict` and its counterpart are
    not used: they step an optimizer that has no state yet, and refuse parameters that have none.
    """

    def __init__(self, objects: dict[str, Any], rank: int = 0, workers: int = 1) -> None:
        if not objects or _PER_RANK in objects:
            raise TypeError("Name what to save, as in Loop(model=model, optimizer=optimizer).")
        for key, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                message = f"{key} cannot be saved: it needs state_dict and load_state_dict."
                if isinstance(value, torch.utils.data.DataLoader):
                    message += " Use torchdata's StatefulDataLoader."
                raise TypeError(message)
        self._rank, self._workers = rank, workers
        self._modules = {k: v for k, v in objects.items() if isinstance(v, torch.nn.Module)}
        self._optimizers = {k: v for k, v in objects.items() if _is_plain_optimizer(v)}
        self._others = {
            k: v for k, v in objects.items() if k not in self._modules | self._optimizers
        }
        self._names = {
            parameter: ("" if key == "model" else f"{key}.") + _WRAPPERS.sub("", name)
            for key, module in self._modules.items()
            for name, parameter in module.named_parameters()
        }
        for key, optimizer in self._optimizers.items():
            if any(parameter not in self._names for parameter in _parameters(optimizer)):
                raise ValueError(f"{key} trains parameters of a module that is not registered.")
        self._bucket_orders: dict[str, BucketOrder] = {}
        self._stepped: set[torch.optim.Optimizer] = set()
        """The optimizers that have taken a step in the loop's current step."""
        self._restored_random: RandomState | None = None
        self._is_at_first_step = True

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Record what an exact resume needs and state dicts leave out. Enter before restoring."""
        self._bucket_orders = BucketOrder.of_all_wrappers(self._names)
        for key, value in self._others.items():
            if is_stateful_loader(value):
                self._others[key] = ExactLoader(key, value)
        with register_optimizer_step_post_hook(lambda stepped, *_: self._stepped.add(stepped)):
            yield

    def begin_step(self) -> None:
        """Call this before each step, and before the code that follows the loop."""
        self._stepped.clear()
        if self._is_at_first_step:
            self._is_at_first_step = False
            for value in self._others.values():
                if isinstance(value, ExactLoader):
                    value.require_unread()
        # Since the restore, the script may have drawn numbers, as `iter` of a DataLoader does.
        if self._restored_random:
            with self.on_own_device():
                set_random_state(self._restored_random)
            self._restored_random = None

    def on_own_device(self) -> AbstractContextManager[Any]:
        """Make the model's GPU current. Many scripts move a model there without doing so."""
        device = next((parameter.device for parameter in self._names if parameter.is_cuda), None)
        return torch.cuda.device(device) if device else nullcontext()

    def capture(self) -> Tensors:
        """Return the live tensors that this rank is to save. Call it `on_own_device`."""
        rank = self._rank
        self._check_weights()
        values: dict[StatePath, Any] = {}
        for key, module in self._modules.items():
            values |= {(key, name): value for name, value in get_model_state_dict(module).items()}
        for key, optimizer in self._optimizers.items():
            for parameter, state in optimizer.state.items():
                values |= {(key, "state", self._names[parameter], k): v for k, v in state.items()}
        tensors = {path: v for path, v in values.items() if torch.is_tensor(v) and v.numel()}
        gradients = self._accumulated_gradients(rank)
        own = {
            "format": FORMAT,
            "workers": self._workers,
            "values": {path: value for path, value in values.items() if path not in tensors},
            "buffers": {path: buffer.cpu() for path, buffer in self._buffers().items()},
            "groups": {key: o.state_dict()["param_groups"] for key, o in self._optimizers.items()},
            "others": {key: value.state_dict() for key, value in self._others.items()},
            "random": get_random_state(),
            "buckets": {key: order.state_dict() for key, order in self._bucket_orders.items()},
            "sparse_gradients": {path[2]: g.cpu() for path, g in gradients.items() if g.is_sparse},
        }
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        share = {path: tensor for path, tensor in tensors.items() if is_saved_by(rank, tensor)}
        for path, gradient in gradients.items():
            is_own = not isinstance(gradient, DTensor) or is_saved_by(rank, gradient)
            if is_own and not gradient.is_sparse:
                share[path] = gradient
        return share | {(_PER_RANK, str(rank)): _as_tensor(own)}

    def restore(self, reader: Reader) -> None:
        """Load the state; call it `on_own_device`. After a resize, ranks load rank 0's pickle."""
        metadata = reader.metadata
        saved: dict[StatePath, Any] = {
            path: metadata.state_dict_metadata[key] for key, path in metadata.planner_data.items()
        }
        is_same_size = sum(path[0] == _PER_RANK for path in saved) == self._workers
        saved_rank = self._rank if is_same_size else 0
        own = _load_rank_state(saved_rank, saved, reader)
        if own["format"] > FORMAT:
            raise NewerFormatError(reader.full_name, own["format"], FORMAT)
        keys = {path[0] for path in (*saved, *own["values"])} | {*own["groups"], *own["others"]}
        if missing := sorted({*self._optimizers, *self._others} - keys):
            raise ValueError(f"The checkpoint holds no {missing}. Start anew in another run.dir.")
        if not is_same_size:
            last = _load_rank_state(own["workers"] - 1, saved, reader)
            self._require_resizable(own, last)
        self._is_at_first_step = False
        for key, order in self._bucket_orders.items():
            if key in own.get("buckets", {}):
                order.load_state_dict(own["buckets"][key])
        for key, module in self._modules.items():
            state = get_model_state_dict(module)
            plain = {path[1]: value for path, value in own["values"].items() if path[0] == key}
            storage.load({(key, n): t for n, t in state.items() if n not in plain}, reader)  # type: ignore[misc]
            set_model_state_dict(module, state | plain)
        for path, buffer in self._buffers().items():
            buffer.copy_(own["buffers"][path])
        for key, optimizer in self._optimizers.items():
            state = self._optimizer_state(key, saved, own["values"], reader)
            optimizer.load_state_dict({"state": state, "param_groups": own["groups"][key]})
        self._restore_gradients(saved_rank, saved, own.get("sparse_gradients", {}), reader)
        for key, value in self._others.items():
            state = own["others"][key]
            if own["format"] == 1 and isinstance(value, ExactLoader):  # format 1 is just a position
                state = {"position": state}
            value.load_state_dict(state)
        if is_same_size:  # otherwise each rank keeps its own random state
            set_random_state(own["random"])
            self._restored_random = own["random"]

    def _require_resizable(self, first: dict[str, Any], last: dict[str, Any]) -> None:
        """Refuse a new number of workers if the state has positions in each rank's own data."""
        for key, value in self._others.items():
            state = first["others"][key]
            if isinstance(value, ExactLoader):
                is_per_rank = bool(state)
            else:
                is_per_rank = isinstance(value, Iterable) and not torch.equal(
                    _as_tensor(state), _as_tensor(last["others"][key])
                )
            if is_per_rank:
                raise ValueError(
                    f"The checkpoint has the positions of {first['workers']} worker(s) in {key}, "
                    f"and {self._workers} would repeat or skip samples. Resume with "
                    f"{first['workers']}, or take {key} out of Loop(...) to read its data from "
                    "the beginning."
                )

    def _accumulated_gradients(self, rank: int) -> Tensors:
        """The gradients that await an optimizer step, if the loop's steps are micro-batches."""
        used = {parameter for stepped in self._stepped for parameter in _parameters(stepped)}
        return {
            self._gradient_path(parameter, rank): parameter.grad
            for optimizer in self._optimizers.values()
            for parameter in _parameters(optimizer)
            if parameter not in used and parameter.grad is not None and parameter.numel()
        }

    def _gradient_path(self, parameter: torch.nn.Parameter, rank: int) -> StatePath:
        """The key includes the rank, since under DDP's `no_sync` each has its own gradients."""
        owner = "sharded" if isinstance(parameter, DTensor) else str(rank)
        return _GRADIENTS, owner, self._names[parameter]

    def _restore_gradients(
        self, rank: int, saved: dict[StatePath, Any], sparse: dict[str, Any], reader: Reader
    ) -> None:
        gradients = {}
        for parameter, name in self._names.items():
            if (path := self._gradient_path(parameter, rank)) in saved:
                parameter.grad = gradients[path] = torch.empty_like(parameter)
            elif name in sparse:
                parameter.grad = sparse[name].to(parameter.device)
        if gradients:
            storage.load(gradients, reader)

    def _optimizer_state(
        self, key: str, saved: dict[StatePath, Any], plain: dict[StatePath, Any], reader: Reader
    ) -> dict[Any, Any]:
        """Build an optimizer's state from what was saved, since a fresh one has none to fill."""
        parameters = _parameters(self._optimizers[key])
        numbers = {self._names[parameter]: number for number, parameter in enumerate(parameters)}
        if lost := sorted({path[2] for path in (*saved, *plain) if path[0] == key} - {*numbers}):
            raise ValueError(
                f"The checkpoint's {key} has state for {lost}, which it no longer optimizes. "
                "Change that back, or start anew in another run.dir."
            )
        tensors = {}
        for path, stored in saved.items():
            if path[0] == key:
                like, dtype = parameters[numbers[path[2]]], stored.properties.dtype
                fits = stored.size == like.shape and path[3] != "step"
                tensors[path] = (
                    torch.empty_like(like, dtype=dtype)
                    if fits
                    else torch.empty(stored.size, dtype=dtype)
                )
        storage.load(tensors, reader)
        state: dict[int, dict[str, Any]] = {}
        for path, value in (tensors | plain).items():
            if path[0] == key:
                state.setdefault(numbers[path[2]], {})[path[3]] = value
        return state

    def _buffers(self) -> Tensors:
        """The persistent, unsharded buffers. Each rank saves its own, as batch statistics vary."""
        return {
            (key, _WRAPPERS.sub("", name)): buffer
            for key, module in self._modules.items()
            for name, buffer in module.named_buffers()
            if not isinstance(buffer, DTensor) and compat.is_persistent_buffer(module, name)
        }

    def _check_weights(self) -> None:
        """Refuse to save weights that are not finite, or that should match rank 0's and do not."""
        sums = [local_shard(p)[0].sum(dtype=torch.float32) for p in self._names]
        if not all(map(torch.isfinite, sums)):
            raise FloatingPointError("The weights are not finite, and are not saved.")
        if dist.is_initialized() and dist.get_world_size() > 1:
            plain = [
                float(s)
                for s, p in zip(sums, self._names, strict=True)
                if not isinstance(p, DTensor)
            ]
            first = [plain]
            dist.broadcast_object_list(first)
            if first != [plain]:
                raise ValueError(
                    "This rank's parameters differ from rank 0's, of which one copy is saved. "
                    "Keep them equal (DDP), or shard them as DTensors (fully_shard)."
                )


def _is_plain_optimizer(value: object) -> bool:
    if type(value).__name__ == "ZeroRedundancyOptimizer":
        raise TypeError("A ZeroRedundancyOptimizer cannot be saved. Use fully_shard instead.")
    return isinstance(value, torch.optim.Optimizer)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _load_rank_state(rank: int, saved: dict[StatePath, Any], reader: Reader) -> Any:
    path = (_PER_RANK, str(rank))
    tensor = torch.empty(saved[path].size, dtype=torch.uint8)
    storage.load({path: tensor}, reader)
    return _from_tensor(tensor)


def _as_tensor(value: object) -> torch.Tensor:
    """Pickle a value into bytes, padded so that the staging buffer rarely changes in size."""
    file = io.BytesIO()
    torch.save(value, file)
    content = file.tell().to_bytes(8, "little") + file.getvalue()
    padded = bytearray(content.ljust(-(-len(content) // 65536) * 65536, b"\0"))
    return torch.frombuffer(padded, dtype=torch.uint8)


def _from_tensor(tensor: torch.Tensor) -> Any:
    content = tensor.numpy().tobytes()
    file = io.BytesIO(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return torch.load(file, map_location="cpu", weights_only=False)
