"""Every error raised for bad data or configuration. Each message names the place, the cause and the fix."""

from __future__ import annotations


class LoaderError(Exception):
    """The base of all of this package's errors."""


class ConfigError(LoaderError, ValueError):
    """An argument, mixture file, spec or checkpoint that cannot be used as given."""


class DatasetNotFoundError(LoaderError, LookupError):
    """No dataset is where it was looked for."""


class DataError(LoaderError):
    """A dataset's content is damaged. It is the same for every reader, so it may be left out or replaced."""

    @classmethod
    def at(cls, file: str, cause: str, fix: str, episode: int | str | None = None) -> DataError:
        place = file if episode is None else f"{file}, episode {episode}"
        return cls(f"{place}: {cause.rstrip('.')}. {fix}")


class StorageError(LoaderError):
    """Storage did not answer, or refused. Other ranks may have been served, so nothing is replaced for it."""


class CacheError(LoaderError):
    """The index cache cannot be written, or is damaged."""


class WorkerError(LoaderError, RuntimeError):
    """A DataLoader worker process died."""

    @classmethod
    def died(cls, cause: str) -> WorkerError:
        return cls(
            f"{cause.strip().rstrip('.')}. The usual cause is a lack of memory: use fewer workers, or num_workers=0, "
            "which decodes on threads. Iterating again starts new workers and goes on with the next batch."
        )
