"""Anonymous files in memory, whose descriptors can be passed to other processes."""

import ctypes
import os

_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    """As `os.memfd_create`, which Pythons built for an old glibc, such as conda-forge's, lack."""
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return descriptor
