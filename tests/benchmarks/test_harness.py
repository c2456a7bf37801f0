import contextlib
import hashlib
import shutil
import subprocess
import sys
import threading
import time

import psutil
import pytest

from benchmarks.contenders import counted
from benchmarks.contest import Contender, Timing, run_contest
from benchmarks.gil import gil_share
from benchmarks.processes import CHECKOUT, Child, ContenderFailed

TOY = "tests.benchmarks.toy_contender"
BRIEF = Timing(rounds=2, lead_in=0.01, window=0.02)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def all_ended(pid_file):
    for pid in pid_file.read_text().split():
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_failures_are_reported_and_the_others_go_on(tmp_path):
    contenders = [
        Contender("raises", TOY, {"fault": "raise"}),
        Contender("exits", TOY, {"fault": "exit", "pid_file": str(tmp_path / "exits")}),  # its worker holds the pipe
        Contender("absent", "tests.benchmarks.no_such_module"),
        Contender("no-python", TOY, python=str(tmp_path / "python")),
        Contender("sound", TOY, {"pid_file": str(tmp_path / "sound")}),
    ]
    results = run_contest(contenders, BRIEF, tmp_path)
    assert "the toy broke" in results["raises"]["error"]
    assert "Traceback" in (tmp_path / "raises.log").read_text()
    assert "died" in results["exits"]["error"]
    assert "no_such_module" in results["absent"]["error"]
    assert "cannot be run" in results["no-python"]["error"]
    assert len(results["sound"]["windows"]) == BRIEF.rounds
    eventually(lambda: all_ended(tmp_path / "sound") and all_ended(tmp_path / "exits"))


def test_only_the_first_user_of_a_cache_starts_cold(tmp_path):
    contenders = [
        Contender("twice", TOY, cache=tmp_path / "a", restart=True),
        Contender("later", TOY, cache=tmp_path / "a", restart=True),
        Contender("once", TOY, cache=tmp_path / "b", tuned=True),
    ]
    results = run_contest(contenders, BRIEF, tmp_path)
    assert [result.keys() & {"cold", "warm"} for result in results.values()] == [{"cold", "warm"}, {"warm"}, {"cold"}]
    assert results["once"]["details"] == {"toy": 1, "each": 7, "tried": [7]}


def test_cpu_time_includes_workers(tmp_path):
    results = run_contest([Contender("toy", TOY, {"worker_cpu": 0.1})], Timing(1, 0.01, 0.01), tmp_path)
    assert results["toy"]["cpu_ms_per_sample"] >= 70  # the kernel counts in steps of 10 ms


def test_a_silent_contender_runs_out_of_time(tmp_path):
    with contextlib.closing(Child(TOY, tmp_path / "log", time_limit=0.1)) as child:
        child.send("start", options={"fault": "hang"})
        with pytest.raises(ContenderFailed, match="no answer"):
            for _ in range(2):
                child.receive()


def test_a_busy_contender_and_its_worker_die_with_a_killed_run(tmp_path):
    pid_file = tmp_path / "pids"
    script = f"""
from pathlib import Path
from benchmarks.contest import Contender, Timing, run_contest
toy = Contender("toy", {TOY!r}, dict(fault="hang", pid_file={str(pid_file)!r}))
run_contest([toy], Timing(), Path({str(tmp_path)!r}))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=CHECKOUT) as run:
        try:
            eventually(pid_file.exists)
            assert not all_ended(pid_file)
        finally:
            run.kill()
    eventually(lambda: all_ended(pid_file))


def test_a_loader_that_does_other_work_is_refused():
    with pytest.raises(AssertionError, match="gave 2"):
        next(counted(["ab"], 1, len, 3))
    with pytest.raises(AssertionError, match="nothing"):
        next(counted([], 1, len, 3))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("held", "released"), [(0.4, 0), (0, 0.4), (0.4, 1.2)])
def test_the_gil_share_of_known_work(held, released):
    block = bytes(1 << 23)

    def spend(seconds, step):
        begin = time.thread_time()
        while time.thread_time() - begin < seconds:
            step()

    def work():
        thread = threading.Thread(target=spend, args=(released, lambda: hashlib.sha512(block)))
        thread.start()
        spend(held, lambda: sum(range(20_000)))
        thread.join()

    assert gil_share(work)["share"] == pytest.approx(held / (held + released), abs=0.2)
