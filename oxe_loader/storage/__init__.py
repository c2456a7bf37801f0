"""Local and remote byte access."""

from oxe_loader.storage.locations import open_folder
from oxe_loader.storage.options import Storage

__all__ = ["Storage", "open_folder"]
