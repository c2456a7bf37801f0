"""The one place that imports TensorFlow."""

from __future__ import annotations

import contextlib
from typing import Any

from oxe_loader.errors import ConfigError


def load_tensorflow() -> Any:
    """TensorFlow, with the GPUs hidden from it: by default it would take all their memory."""
    try:
        import tensorflow
    except ImportError as error:
        raise ConfigError(f"This needs TensorFlow ({error}). Install the `tf` extra of oxe-loader.") from error
    with contextlib.suppress(RuntimeError):  # already started by the user's own code, whose choice stands
        tensorflow.config.set_visible_devices([], "GPU")
    return tensorflow
