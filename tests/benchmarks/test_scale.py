import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_scale_benchmark_runs_and_holds_few_files(tmp_path):
    command = [sys.executable, "-m", "benchmarks.scale", "--quick", "--work", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert "204,800 samples from the large index, 204,800 of them distinct" in done.stdout
    assert "3,000 samples from 300 shards under `ulimit -n 256`" in done.stdout
