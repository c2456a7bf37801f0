import os
from pathlib import Path

import pytest

os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true", TF_CPP_MIN_LOG_LEVEL="2")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for variable in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
    os.environ.pop(variable, None)

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the reference data in ../shared is absent")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keeps every test, and every process that one starts, out of the user's cache."""
    os.environ["OXE_LOADER_CACHE"] = str(tmp_path_factory.mktemp("cache"))
