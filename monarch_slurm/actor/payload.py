"""Turns values into payloads: a pickle if they are small, and else a blob of shared memory."""

import marshal
import pickle
import sys
from types import CodeType
from typing import Any, TypeAlias

import cloudpickle

from monarch_slurm.actor.blob import Blob, memory_at, write_blob

Payload: TypeAlias = bytes | Blob

INLINE_BYTES = 64 * 1024

_PLAIN = frozenset({type(None), bool, int, float})


class _Pieces(list[Any]):
    """A file that keeps what is written to it, so that large `bytes` are not copied."""

    write = list.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if type(value) is CodeType:  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        is_tensor = type(value) is getattr(sys.modules.get("torch"), "Tensor", None)
        return (is_tensor and _reduce_tensor(value)) or super().reducer_override(value)


def pack(value: object) -> Payload:
    if type(value) in _PLAIN:
        return pickle.dumps(value)
    pieces = _Pieces()
    buffers: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes < INLINE_BYTES:
            return True
        buffers.append(memory)
        return False

    _Pickler(pieces, 5, stays_inline).dump(value)
    if not buffers and len(pieces) == 1 and len(pieces[0]) < INLINE_BYTES:
        small: bytes = pieces[0]
        return small
    stream = [pickle.PickleBuffer(piece).raw() for piece in pieces]
    return write_blob([stream, *([buffer] for buffer in buffers)])


def unpack(payload: Payload) -> Any:
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    stream, *buffers = payload.parts()
    return pickle.loads(stream, buffers=buffers)


def pack_arguments(callee: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
    try:
        return pack((args, kwargs))
    except Exception as error:
        named = [*enumerate(args, start=1), *kwargs.items()]
        culprit = next((f"argument {name!r}" for name, v in named if not _can_pack(v)), "the call")
        raise unsendable(f"{callee}(): {culprit}", error) from error


def unsendable(what: str, error: Exception) -> TypeError:
    return TypeError(
        f"{what} cannot be sent to another process: {error}. Send plain data, and make such "
        "things as locks, files and generators where they are used."
    )


def _can_pack(value: object) -> bool:
    try:
        pack(value)
    except Exception:
        return False
    return True


def _reduce_tensor(tensor: Any) -> tuple[Any, ...] | None:
    """torch's own way copies twice, and sends the whole storage of a view."""
    is_dense = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    if not is_dense or tensor.is_quantized or tensor.is_meta or vars(tensor) or not tensor.numel():
        return None
    data = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    buffer = pickle.PickleBuffer(memory_at(data.data_ptr(), data.nbytes, data))
    return _rebuild_tensor, (buffer, data.dtype, tuple(data.shape), tensor.requires_grad)


def _rebuild_tensor(buffer: Any, dtype: Any, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    tensor = torch.frombuffer(buffer, dtype=dtype).view(shape)
    tensor = tensor.clone() if tensor.nbytes < INLINE_BYTES else tensor.detach()
    return tensor.requires_grad_(requires_grad)
