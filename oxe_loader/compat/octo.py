"""Octo's `make_oxe_dataset_kwargs_and_weights`, `make_interleaved_dataset` and `make_single_dataset`."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oxe_loader.catalog.custom import registered_spec
from oxe_loader.catalog.member import Member
from oxe_loader.catalog.mixtures import resolve_mixture
from oxe_loader.catalog.sidecars import read_weights
from oxe_loader.catalog.values import Value
from oxe_loader.compat.dataset import ForkDataset, Trajectories
from oxe_loader.compat.forks import Fork
from oxe_loader.compat.frames import as_arrays, fork_statistics
from oxe_loader.compat.kwargs import (
    BuiltIn,
    DatasetKwargs,
    NormalizationType,
    catalog_kwargs,
    check_masks,
    members_of,
    settings_of,
    shared,
    weights_of,
)
from oxe_loader.compat.octo_catalog import OCTO, octo_mixture, octo_spec
from oxe_loader.compat.octo_frames import OctoFrames
from oxe_loader.compat.rlds import StreamOptions
from oxe_loader.compat.transform_kwargs import with_transforms
from oxe_loader.compat.validation import ValidationEngine
from oxe_loader.config.checks import nearest, one_of, whole_number
from oxe_loader.engine.engine import Engine
from oxe_loader.engine.member import OpenMember
from oxe_loader.errors import ConfigError

__all__ = [
    "make_interleaved_dataset",
    "make_oxe_dataset_kwargs",
    "make_oxe_dataset_kwargs_and_weights",
    "make_single_dataset",
]

_log = logging.getLogger(__name__)

_FORK = Fork("octo", OCTO, "repeat")
_SHARED_KEYS = ("skip_unlabeled", "goal_relabeling_strategy", "max_action", "max_proprio", "num_parallel_calls")
_OWN_KEYS = (
    "window_size", "action_horizon", "subsample_length", "task_augment_strategy", "task_augment_kwargs",
    "max_action_dim", "max_proprio_dim", "goal_relabeling_kwargs", "post_chunk_transforms",
)  # fmt: skip
_QUANTILES = {"q01": "p01", "q99": "p99"}


def make_oxe_dataset_kwargs(
    name: str,
    data_dir: str | os.PathLike[str],
    load_camera_views: Sequence[str] = ("primary",),
    load_depth: bool = False,
    load_proprio: bool = False,
    load_language: bool = True,
    force_recompute_dataset_statistics: bool = False,
    action_proprio_normalization_type: NormalizationType | str = NormalizationType.NORMAL,
) -> dict[str, Any]:
    """One dataset's dict, with Octo's recipe. Statistics are never stale, so they need no forcing."""
    (member,) = resolve_mixture([name], OCTO)
    kwargs = catalog_kwargs(data_dir, member, OCTO, load_camera_views, load_depth, False, load_language)
    for key in ("absolute_action_mask", "dataset_frame_transform_kwargs"):
        kwargs.pop(key, None)
    spec = None if registered_spec(member.name) else octo_spec(member.name)
    defaults = {**kwargs["standardize_fn"].defaults, "state_obs_keys": ["proprio"]}
    kwargs["standardize_fn"] = BuiltIn(replace(member, spec=spec), defaults)
    if spec and spec.cameras:
        defaults["image_obs_keys"] = {
            view: spec.cameras.get(view, "").removeprefix("observation/") or None for view in load_camera_views
        }
        kwargs["image_obs_keys"] = dict(defaults["image_obs_keys"])
    kwargs["action_proprio_normalization_type"] = action_proprio_normalization_type
    return {**kwargs, "proprio_obs_key": "proprio"} if load_proprio else kwargs


def make_oxe_dataset_kwargs_and_weights(
    data_mix: str | Sequence[tuple[str, float]], data_dir: str | os.PathLike[str], *arguments: Any, **keywords: Any
) -> tuple[list[dict[str, Any]], list[float]]:
    """A dict and a raw weight for each dataset of a mixture. The other arguments are `make_oxe_dataset_kwargs`'s."""
    members = resolve_mixture(octo_mixture(data_mix), OCTO)
    if plain := [
        one.name for one in members if replace(one, preferred_version=None) != Member(one.name, one.weight, one.version)
    ]:
        raise ConfigError(f"Octo's dicts cannot hold the options that the mixture gives {plain}. Use FrameStream.")
    names = ["/".join(filter(None, (member.name, member.version))) for member in members]
    dicts = [make_oxe_dataset_kwargs(name, data_dir, *arguments, **keywords) for name in names]
    return dicts, [member.weight for member in members]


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
    **options: Any,
) -> ForkDataset:
    """This rank's frames from `iterator()`, with `dataset_statistics` and `sample_weights`.

    `options` are `seed`, `rank`, `world_size`, `cache_dir`, `on_error`, `order`, `storage` and `threads`.
    """
    steps, frame = dict(traj_transform_kwargs or {}), dict(frame_transform_kwargs or {})
    convert = _frames(steps, frame, train)
    if any(kwargs.get("ignore_errors") for kwargs in dataset_kwargs_list):
        options = {"on_error": "replace", **options}
    added, dicts = StreamOptions(**options), [_as_openvla_kwargs(kwargs) for kwargs in dataset_kwargs_list]
    settings = settings_of(added.settings(shuffle_buffer_size, balance_weights), dicts, train)
    if shared(dataset_kwargs_list, "skip_norm", bool):
        settings = replace(settings, normalization=None)
    window = {"window_size": convert.window_size, "future_action_window_size": convert.action_horizon - 1}
    known = {key: steps[key] for key in _SHARED_KEYS if key in steps}
    settings = with_transforms(replace(settings, **_FORK.settings(train)), known | window, frame, train)
    root, members = members_of(dicts, weights_of(dicts, sample_weights), OCTO)
    engine = (Engine if train else ValidationEngine)(root, members, settings)
    check_masks(engine, dicts)
    convert.check_widths(engine)
    if train and steps.get("subsample_length") is not None:
        length = whole_number("subsample_length", steps["subsample_length"], 1)
        pairs = zip(members, engine.members, strict=True)
        engine = Engine(root, [_subsampled(*pair, length) for pair in pairs], settings)
    dataset = added.dataset(engine, dicts, batch_size, convert)
    statistics = (_statistics(member, settings.proprio) for member in engine.members)
    dataset.dataset_statistics = dict(zip(dataset.names, statistics, strict=True))
    return dataset


def make_single_dataset(dataset_kwargs: Mapping[str, Any], *, train: bool, **arguments: Any) -> Trajectories:
    """One dataset's episodes, with `dataset_statistics`. The arguments are as above."""
    steps = dict(arguments.pop("traj_transform_kwargs", None) or {})
    if steps.pop("subsample_length", None) and train:
        _log.warning("make_single_dataset gives whole episodes: only make_interleaved_dataset subsamples.")
    return Trajectories(
        make_interleaved_dataset([dataset_kwargs], train=train, traj_transform_kwargs=steps, **arguments)
    )


def _frames(steps: Mapping[str, Any], frame: dict[str, Any], train: bool) -> OctoFrames:
    """Takes Octo's own keys out of `frame`."""
    for key in set(steps) - {*_SHARED_KEYS, *_OWN_KEYS}:
        is_openvlas = key == "future_action_window_size"
        hint = " Octo's action_horizon is one more." if is_openvlas else nearest(key, (*_SHARED_KEYS, *_OWN_KEYS))
        raise ConfigError(f"traj_transform_kwargs: the key {key!r} is not known.{hint}")
    if steps.get("post_chunk_transforms"):
        raise ConfigError(
            "post_chunk_transforms are TensorFlow functions, which do not run here. "
            "Change the frames that iterator() gives."
        )
    if any(value is not None for value in (steps.get("goal_relabeling_kwargs") or {}).values()):
        raise ConfigError(
            "goal_relabeling_kwargs is not supported: goals come from the whole rest of the episode. Leave it out."
        )
    strategy = steps.get("task_augment_strategy")
    if strategy == "delete_and_rephrase":
        raise ConfigError(
            'delete_and_rephrase is not supported. Pass "delete_task_conditioning", and rephrase in your own loop.'
        )
    one_of("task_augment_strategy", strategy, ("delete_task_conditioning", None))
    augment = dict(steps.get("task_augment_kwargs") or {})
    if strategy and list(augment) != ["keep_image_prob"]:
        raise ConfigError(f"task_augment_kwargs must hold keep_image_prob alone, not {list(augment)}.")
    dropout, keep_key = frame.pop("image_dropout_prob", 0.0), frame.pop("image_dropout_keep_key", None)
    return OctoFrames(
        window_size=whole_number("window_size", steps.get("window_size", 1), 1),
        action_horizon=whole_number("action_horizon", steps.get("action_horizon", 1), 1),
        max_action_dim=steps.get("max_action_dim"),
        max_proprio_dim=steps.get("max_proprio_dim"),
        keep_image_prob=augment["keep_image_prob"] if strategy and train else None,
        image_dropout_prob=dropout if train else 0.0,
        image_dropout_keep_key=keep_key,
    )


def _as_openvla_kwargs(octo: Mapping[str, Any]) -> dict[str, Any]:
    handled = ("skip_norm", "ignore_errors", "force_recompute_dataset_statistics")
    kwargs = {key: value for key, value in octo.items() if key not in handled}
    if kwargs.pop("filter_functions", None):
        raise ConfigError(
            f"{octo.get('name')}: filter_functions cannot run, as episodes are chosen before any is read. Leave them "
            "out, and write the episodes that you want with `oxe-loader convert`."
        )
    if any(sign in (kwargs.get("language_key") or "") for sign in "*?["):
        raise ConfigError(f"{octo.get('name')}: language_key cannot be a pattern. Name one key.")
    if key := kwargs.pop("proprio_obs_key", None):
        kwargs["state_obs_keys"] = [key]
    kind = kwargs.get("action_proprio_normalization_type")
    if getattr(kind, "value", kind) == "bounds":  # Octo's bounds are the quantiles
        kwargs["action_proprio_normalization_type"] = "bounds_q99"
    spec: Any = kwargs.get("standardize_fn")
    if hasattr(spec, "keys"):  # a ModuleSpec
        function = getattr(importlib.import_module(spec["module"]), spec["name"])
        kwargs["standardize_fn"] = functools.partial(function, *spec["args"], **spec["kwargs"])
    return kwargs


def _subsampled(member: Member, opened: OpenMember, length: int) -> Member:
    """A longer episode gives `length` of its frames a pass, so each of them weighs less."""
    starts = np.asarray(opened.selection.episode_starts())
    episodes, weights = opened.selection.locate(starts[:-1])["ordinal"], np.minimum(1, length / np.diff(starts))
    if weights.min() == 1:
        return member
    values = dict(zip(episodes.tolist(), weights.tolist(), strict=True))
    return replace(member, weights=read_weights(Value(values, "subsample_length"), None))


def _statistics(member: OpenMember, proprio: bool) -> dict[str, Any]:
    statistics = fork_statistics(member, proprio)
    for key in ("action", "proprio"):
        statistics[key] = {_QUANTILES.get(name, name): values for name, values in statistics[key].items()}
    return as_arrays({key: value for key, value in statistics.items() if proprio or key != "proprio"})
