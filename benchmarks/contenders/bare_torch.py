"""What `import torch` costs in memory, to be subtracted from ours."""

import os

import torch

from benchmarks.procfs import megabytes

DETAILS = {"torch": torch.__version__}


def probe() -> dict[str, float]:
    return {"private_mb": megabytes(os.getpid(), "status", "RssAnon")}
