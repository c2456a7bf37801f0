"""`make_interleaved_dataset` and `make_single_dataset`, as OpenVLA and its descendants have them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from oxe_loader.compat.dataset import Convert, ForkDataset, Trajectories, stream_over
from oxe_loader.compat.descendants import open_engine
from oxe_loader.compat.forks import block_order, choose_fork
from oxe_loader.compat.frames import as_arrays, fork_statistics
from oxe_loader.compat.interleaved import epoch_length
from oxe_loader.compat.kwargs import DatasetKwargs, check_masks, members_of, settings_of, shared, weights_of
from oxe_loader.compat.tables import with_our_recipe
from oxe_loader.compat.transform_kwargs import with_transforms
from oxe_loader.compat.validation import ValidationEngine
from oxe_loader.config.checks import whole_number
from oxe_loader.config.options import BlockOrder, Replace
from oxe_loader.config.settings import Settings
from oxe_loader.engine.engine import Engine
from oxe_loader.integrations.torch.ranks import TorchRanks
from oxe_loader.storage import Storage


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """The arguments that we add to the forks' functions. They are `FrameDataset`'s."""

    seed: int = 0
    rank: int | None = None
    world_size: int | None = None
    process_group: Any = None
    cache_dir: str | os.PathLike[str] | None = None
    on_error: Literal["raise", "replace"] | Replace = "raise"
    order: Literal["blocks"] | BlockOrder | None = None
    storage: Storage | None = None
    threads: int | None = None

    def settings(self, shuffle_buffer_size: int, balance: bool) -> Settings:
        return Settings(
            balance=bool(balance),
            seed=self.seed,
            cache_dir=self.cache_dir,
            on_error=self.on_error,
            order=block_order(self.order, shuffle_buffer_size),
            storage=self.storage,
        )

    def dataset(
        self, engine: Engine, dicts: DatasetKwargs, batch_size: int | None, convert: Convert | None
    ) -> ForkDataset:
        return ForkDataset(
            stream_over(engine, TorchRanks(self.rank, self.world_size, self.process_group), self.threads),
            [kwargs["name"] for kwargs in dicts],
            language=shared(dicts, "language_key", bool),
            batch_size=None if batch_size is None else whole_number("batch_size", batch_size, 1),
            convert=convert,
        )


def make_interleaved_dataset(
    dataset_kwargs_list: DatasetKwargs,
    sample_weights: Sequence[float] | None = None,
    *,
    train: bool,
    shuffle_buffer_size: int = 8192,
    traj_transform_kwargs: Mapping[str, Any] | None = None,
    frame_transform_kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    balance_weights: bool = False,
    traj_transform_threads: int | None = None,
    traj_read_threads: int | None = None,
    load_all_data_for_training: bool | None = None,
    training_phase: str | None = None,
    fork: str | None = None,
    **options: Any,
) -> tuple[ForkDataset, int, dict[str, Any]]:
    """This rank's frames, the epoch's length, and each dataset's statistics. Octo's is in `oxe_loader.compat.octo`.

    `fork` says whose chunks and splits to give. It defaults to "cogact" with `load_all_data_for_training`, to "univla"
    with `training_phase`, and otherwise to "openvla". `options` are those of `patch_prismatic`.
    """
    chosen = choose_fork(fork, load_all_data_for_training=load_all_data_for_training, training_phase=training_phase)
    added, dicts = StreamOptions(**options), [with_our_recipe(kwargs, chosen.rules) for kwargs in dataset_kwargs_list]
    settings = settings_of(added.settings(shuffle_buffer_size, balance_weights), dicts, train)
    settings = replace(settings, **chosen.settings(train))
    settings = with_transforms(settings, traj_transform_kwargs or {}, frame_transform_kwargs or {}, train)
    weights = weights_of(dicts, sample_weights)
    root, members = members_of(dicts, weights, chosen.rules)
    engine, convert = open_engine(chosen, root, members, settings, Engine if train else ValidationEngine)
    check_masks(engine, dicts)
    dataset = added.dataset(engine, dicts, batch_size, convert)
    dataset.dataset_statistics = {
        name: as_arrays(fork_statistics(member, settings.proprio))
        for name, member in zip(dataset.names, engine.members, strict=True)
    }
    return dataset, epoch_length(engine, weights), dataset.dataset_statistics


def make_single_dataset(
    dataset_kwargs: Mapping[str, Any], *, train: bool, **arguments: Any
) -> tuple[Trajectories, int, dict[str, Any]]:
    """One dataset's episodes, how many all its splits have, and its statistics. The arguments are as above."""
    episodes = Trajectories(make_interleaved_dataset([dataset_kwargs], train=train, **arguments)[0])
    return episodes, int(episodes.dataset_statistics["num_trajectories"]), episodes.dataset_statistics
