import pytest

from tests.training.helpers import write_root


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    return write_root(tmp_path_factory.mktemp("toys"))
