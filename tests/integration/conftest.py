import os

import pytest
import torch

from tests.training.helpers import write_root

os.environ.setdefault("USE_TF", "0")  # or old transformers imports TensorFlow where it is installed


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return write_root(tmp_path_factory.mktemp("toys"))


@pytest.fixture(autouse=True)
def one_thread():
    """torch's threads spin while they wait, which on a busy machine costs more than these models do."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
