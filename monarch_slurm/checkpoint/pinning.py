"""Host memory that can be pinned, so that a GPU copies into it directly and beside its kernels."""

import ctypes
import mmap
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch

_PORTABLE = 1  # cudaHostRegisterPortable and hipHostRegisterPortable


class HostBuffer(mmap.mmap):
    """A shared mapping of a file, or of anonymous memory. It is unpinned before it is unmapped.

    torch's pinned allocator would not do: its memory ends with the process, and is rounded up to
    a power of two.
    """

    _has_tried = False
    _pinned: tuple[int, torch.device, int] | None = None
    """The address that is registered, with the device and the process that registered it."""

    @classmethod
    def map(cls, size: int, descriptor: int = -1) -> Self:
        """Map the memory and touch its pages, so that a lack of memory shows at once."""
        return cls(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

    def pin(self, device: torch.device) -> None:
        """Pin the memory once, if the device is a GPU. If the driver refuses, copies are slower."""
        if device.type == "cuda" and not self._has_tried:
            self._has_tried = True
            # The runtime keeps a thread's last error, and torch would raise it after that thread's
            # next kernel. So the call that may fail gets a thread of its own.
            with ThreadPoolExecutor(1, "pinning") as thread:
                thread.submit(self._register, device).result()

    def _register(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(address, len(self), _PORTABLE)):
            print(
                f"The GPU driver could not pin {len(self) / 2**30:.3g} GiB of host memory (error "
                f"{error}), so saves and snapshots will be slower. Check `ulimit -l` on the node.",
                file=sys.stderr,
            )
        else:
            self._pinned = address, device, os.getpid()

    def __del__(self) -> None:
        # If the address stayed registered, copies to memory that is mapped there later would be
        # lost. A forked child must not call the driver.
        if self._pinned and not sys.is_finalizing():
            address, device, pid = self._pinned
            if pid == os.getpid():
                with torch.cuda.device(device):
                    torch.cuda.cudart().cudaHostUnregister(address)
