"""The optional packages, imported only when a LeRobot dataset is read."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from oxe_loader.errors import ConfigError


@functools.cache
def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"Reading LeRobot datasets needs the package {module.partition('.')[0]!r}, which does not import "
            f"({error}). Install the `lerobot` extra: pip install 'oxe-loader[lerobot]'"
        ) from error
