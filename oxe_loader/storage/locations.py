"""From what a user calls a folder to the `Folder` that reads it."""

from __future__ import annotations

import os
from urllib.parse import unquote

from oxe_loader.errors import ConfigError
from oxe_loader.storage.folder import Folder
from oxe_loader.storage.local import LocalFolder
from oxe_loader.storage.options import Storage


def open_folder(location: str | os.PathLike[str], storage: Storage | None = None) -> Folder:
    """The folder at a path or URL, whether or not it exists. Nothing is read yet."""
    if storage is None:
        storage = Storage()
    if not isinstance(storage, Storage):
        raise ConfigError(f"storage must be an oxe_loader.Storage, not a {type(storage).__name__}.")
    if not isinstance(location, str | os.PathLike) or not os.fspath(location) or "\0" in os.fsdecode(location):
        raise ConfigError(f"A data folder must be a path or a URL, not {location!r}.")
    path = os.fsdecode(location)
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://").removeprefix("localhost"))
    return LocalFolder(os.path.expanduser(path), storage.concurrency or 0)
