"""Read-only memory maps that hold no file descriptor, so that a large mixture fits under `ulimit -n`."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref

import numpy as np

_MAP_FAILED = ctypes.c_void_p(-1).value


def map_file(descriptor: int, size: int) -> np.ndarray:
    """The file's bytes. The map lasts as long as the array or any view of it."""
    if os.name != "posix":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc.munmap, address, size).atexit = False  # threads may still be reading at exit
    array = np.frombuffer(memoryview(memory), np.uint8)
    array.flags.writeable = False
    return array
