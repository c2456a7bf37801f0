"""Random runs of loaders on several ranks, against a model that knows only an epoch and an offset."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import time

import pytest

from oxe_loader import make_dataloader
from tests.training.helpers import marks, toy

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

LENGTH, EPOCHS = 67, 60


class Failing:
    """A collate_fn that fails at one sample while a file names it, in whichever process it runs."""

    def __init__(self, file):
        self.file = file

    def __call__(self, items):
        found = marks(items)
        if self.file.is_symlink() and os.readlink(self.file) in map(str, found):
            raise StopIteration if found[0][3] % 2 else ZeroDivisionError
        return os.getpid(), found


class Run:
    def __init__(self, root, folder, seed):
        self.root, self.random, self.collate = root, random.Random(seed), Failing(folder / "failing")
        self.view = toy(root).as_map(EPOCHS)
        self.epoch = self.offset = 0  # the model
        self.launch()

    def launch(self):
        self.passes, self.loaders = None, []
        self.ranks, self.size = self.random.randint(1, 3), self.random.randint(2, 9)
        self.workers, persistent = self.random.choice([0, 0, 1, 2]), self.random.random() < 0.5
        for rank in range(self.ranks):
            dataset = toy(self.root, rank=rank, world_size=self.ranks, threads=1)
            options = {"collate_fn": self.collate, "persistent_workers": persistent}
            self.loaders.append(make_dataloader(dataset, self.size, self.workers * (rank == 0), **options))

    def expected(self):
        """Each rank's next batch. A tail too short for all ranks is left out."""
        first = self.epoch * LENGTH + self.offset
        count = min(self.size, (LENGTH - self.offset) // self.ranks)
        return [marks(self.view[first + n * self.ranks + r] for n in range(count)) for r in range(self.ranks)]

    def begin(self):
        if not self.passes:
            self.passes = [iter(loader) for loader in self.loaders]
            if not self.expected()[0]:
                self.epoch, self.offset = self.epoch + 1, 0

    def step(self):
        self.begin()
        expected = self.expected()
        found = [next(own, (None, [])) for own in self.passes]
        assert [own for _, own in found] == expected
        self.offset += len(expected[0]) * self.ranks
        if not expected[0]:
            self.passes, self.epoch, self.offset = None, self.epoch + 1, 0
        return found[0][0]

    def break_off(self):
        if self.step():
            self.passes, self.epoch, self.offset = None, self.epoch + 1, 0
            self.step()

    def set_epoch(self):
        self.passes = None
        self.epoch, self.offset = self.random.choice([n for n in range(8) if not 0 <= n - self.epoch <= 1]), 0
        for loader in self.loaders:
            self.random.choice([loader, loader.dataset]).set_epoch(self.epoch)

    def resume(self):
        states = [json.dumps(loader.state_dict()) for loader in self.loaders]
        assert len({json.loads(state)["position"] for state in states}) == 1
        self.launch()
        for loader in self.loaders:
            self.random.choice([loader, loader.dataset]).load_state_dict(json.loads(self.random.choice(states)))

    def fail(self):
        self.resume()  # so that no worker has made the batch already
        if self.ranks > 1 and not self.expected()[0]:  # only rank 0 will ask, and real ranks enter an epoch together
            self.step()
            self.resume()
        self.begin()
        self.collate.file.symlink_to(str(self.expected()[0][0]))
        with pytest.raises((RuntimeError, ZeroDivisionError)):
            next(self.passes[0])
        self.collate.file.unlink()
        if self.random.random() < 0.5:
            self.passes[0] = iter(self.loaders[0])

    def kill(self):
        """During the training step, where torch raises from a signal handler."""
        pid = self.step()
        victims = [one for one in multiprocessing.active_children() if one.pid == pid]
        if not victims or not self.expected()[0]:
            return
        with contextlib.suppress(RuntimeError):
            os.kill(pid, signal.SIGKILL)
            while victims[0].exitcode is None:
                time.sleep(0.005)
        if self.random.random() < 0.5:
            self.passes[0] = None
            self.passes[0] = iter(self.loaders[0])
        self.step()


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))])
def test_no_sample_is_lost_or_repeated(root, tmp_path, seed):
    run = Run(root, tmp_path, seed)
    moves = [run.step] * 8 + [run.break_off, run.set_epoch, run.resume, run.fail, run.kill, run.kill]
    for _ in range(60):
        run.random.choice(moves)()
