"""A contender that behaves as a test asks."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

DETAILS = {"toy": 1}


def probe(**_):
    return {"options": {"each": 7}, "tried": [7]}


def build(fault=None, each=1, pid_file=None, worker_cpu=0.0):
    if pid_file:
        worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"], close_fds=False)
        Path(f"{pid_file}.tmp").write_text(f"{os.getpid()} {worker.pid}")
        os.rename(f"{pid_file}.tmp", pid_file)
    for count in itertools.count():
        if count == 1 and fault == "raise":
            raise RuntimeError("the toy broke")
        if count == 1 and fault == "exit":
            os._exit(0)
        if fault == "hang":
            time.sleep(300)
        if worker_cpu:
            spin = f"import time\nwhile time.process_time() < {worker_cpu}: pass"
            subprocess.run([sys.executable, "-S", "-c", spin], check=True)
        time.sleep(0.001)
        yield each
