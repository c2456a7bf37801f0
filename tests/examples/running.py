"""Runs the examples as a user does."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(program, mixture, output, *options, ranks=None):
    """Returns what the program printed, and each dataset's held-out error over that of predicting the mean."""
    command = [sys.executable]
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [EXAMPLES / program, mixture.parent, mixture, "--output", output, *options]
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(EXAMPLES.parent), os.environ.get("PYTHONPATH")])),
    }
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    scores = json.loads((output / "scores.json").read_text())
    names = {key.rpartition("/")[0] for key in scores}
    return done.stdout, {name: scores[f"{name}/error"] / scores[f"{name}/mean_error"] for name in names}
