"""The share of this process's CPU time that is spent holding the GIL. Needs a C compiler."""

from __future__ import annotations

import ctypes
import math
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path


def gil_share(work: Callable[[], object]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("gil_sampler.c"), f"{folder}/gil_sampler.so"
        compiler = shlex.split(os.environ.get("CC", "cc"))
        subprocess.run([*compiler, "-O2", "-shared", "-fPIC", source, "-o", library], check=True, timeout=120)
        sampler = ctypes.CDLL(library)
    counts = (ctypes.c_long * 2)()
    if sampler.start_sampling(ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p)):
        raise OSError("the profiling timer could not be set")
    try:
        work()
    finally:
        sampler.stop_sampling(counts)
    ticks = sum(counts)
    share = counts[1] / ticks
    return {"share": share, "standard_error": math.sqrt(share * (1 - share) / ticks), "ticks": ticks}
