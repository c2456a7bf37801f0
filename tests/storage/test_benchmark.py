import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.remote.s3_server import NO_SERVER, find_weed


@pytest.mark.slow
@pytest.mark.skipif(find_weed() is None, reason=NO_SERVER)
def test_the_quick_benchmark_runs(tmp_path):
    command = [sys.executable, "-m", "benchmarks.remote", "--work", tmp_path, "--quick", "--json", tmp_path / "out"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True, text=True)
    results = json.loads((tmp_path / "out").read_text())
    assert "| Share of the rate kept |" in done.stdout
    for order in ("global", "block"):
        assert results[order]["identical"] and results[order]["direct"]["bytes"] >= results[order]["needed_bytes"] > 0
