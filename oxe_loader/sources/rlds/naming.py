"""The names of a dataset's files."""

from __future__ import annotations

import re

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def shard_name(dataset: str, split: str, shard: int, shards: int, template: str = DEFAULT_TEMPLATE) -> str:
    """Fills in a TFDS file template. Raises KeyError for a variable that TFDS does not have."""
    digits = max(5, len(str(shards)))
    index, count = f"{shard:0{digits}d}", f"{shards:0{digits}d}"
    variables = {
        "DATASET": dataset,
        "SPLIT": split,
        "FILEFORMAT": "tfrecord",
        "SHARD_INDEX": index,
        "NUM_SHARDS": count,
        "SHARD_X_OF_Y": f"{index}-of-{count}",
    }
    return re.sub(r"\{([^{}]*)\}", lambda match: variables[match[1]], template)
