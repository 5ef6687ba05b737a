"""Passes a micro-batch from one process to another in an anonymous file in memory.

Such a file has no name in /dev/shm, so the kernel frees it however the processes end.
"""

import io
import mmap
import os
import pickle
import struct
from typing import Any, BinaryIO

import cloudpickle
import torch
from numpy.typing import NDArray
from torch import Tensor

from monarch_slurm.actor.transport import memfd_create

_MAPPED_BYTES = 64 * 1024
"""An array of at least this size is mapped by the receiver, and a smaller one is copied."""
_MAX_SPREAD = 8
"""A view whose values are spread over more than this many times their size is compacted."""
_INDEX_OFFSET = struct.Struct("Q")


def write_batch(batch: object) -> BinaryIO:
    """Write any picklable value. The file has the large arrays, and then the pickle."""
    file = os.fdopen(memfd_create("micro-batch"), "wb")
    spans, stream = [], io.BytesIO()

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (memory := buffer.raw()).nbytes < _MAPPED_BYTES:
            return True
        start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
        spans.append((start, start + file.write(memory)))
        return False

    _Pickler(stream, 5, stays_in_pickle).dump(batch)
    offset = file.tell()
    pickle.dump((spans, stream.getvalue()), file)
    file.write(_INDEX_OFFSET.pack(offset))
    file.flush()
    return file


def read_batch(descriptor: int) -> Any:
    """Rebuild the value. Its arrays may be changed, and stay valid after the file is closed."""
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    (offset,) = _INDEX_OFFSET.unpack(memory[-_INDEX_OFFSET.size :])
    spans, stream = pickle.loads(memory[offset:])
    return pickle.loads(stream, buffers=[memory[start:end] for start, end in spans])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        return (type(value) is Tensor and _reduce_tensor(value)) or super().reducer_override(value)


def _reduce_tensor(tensor: Tensor) -> tuple[Any, ...] | None:
    """Pickle a dense tensor without the rest of its storage, which may be a whole dataset.

    The strides are kept, because they choose the kernel and so the rounding, as in a convolution.
    """
    is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_quantized or vars(tensor) or not tensor.numel():
        return None
    data = tensor.detach().resolve_conj().resolve_neg()
    if _span(data) > _MAX_SPREAD * data.numel():
        data = data.clone()
    content = data.as_strided((_span(data),), (1,)).view(torch.uint8).numpy()
    return _rebuild_tensor, (content, data.dtype, data.shape, data.stride(), tensor.requires_grad)


def _span(tensor: Tensor) -> int:
    """The number of elements of the storage from the tensor's first to its last."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in sizes)


def _rebuild_tensor(
    content: NDArray[Any],
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    requires_grad: bool,
) -> Tensor:
    flat = torch.from_numpy(content)
    if content.nbytes < _MAPPED_BYTES:
        flat = flat.clone()  # into memory that is aligned as torch's own is
    return flat.view(dtype).as_strided(shape, strides).detach().requires_grad_(requires_grad)
