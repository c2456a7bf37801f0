"""Cameras whose frames are decoded before they are rendered: videos, and those that a cache or a window keeps.

A video frame is always shrunk to its output size first and cropped after, so it has the same bytes whether it comes
from the decoder, from a window or from the frame cache.
"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from oxe_loader.config.settings import Settings
from oxe_loader.engine.member import Channel, OpenMember
from oxe_loader.engine.planning import Planner
from oxe_loader.engine.sizes import first_size
from oxe_loader.engine.views import View
from oxe_loader.errors import DataError
from oxe_loader.images import Renderer, kernel
from oxe_loader.index.frames import CachedCamera, Frame, FrameFolder
from oxe_loader.index.progress import progress
from oxe_loader.index.values import Locator, Read, longest_runs
from oxe_loader.storage.threads import StoppablePool
from oxe_loader.video.runs import POSITION_BITS
from oxe_loader.wording import byte_size

_log = logging.getLogger(__name__)

_TASK_FRAMES = 8  # at least, so that short groups of frames are worth a task
_NEIGHBOUR_ROWS = 512  # on each side of a miss, searched for frames with its key frame
_MEASURED_RUNS, _MEASURED_ROWS = 16, 64  # few places, as each may cost a read of the index
_FAR_APART = 4  # frames decoded for one, on average; about a key frame every 8
_FILLED_AT_ONCE = 2**13
_QUICKER_TO_DECODE = 4  # times, up to which a JPEG is decoded for each sample that shows it


class FrameReader:
    """Decodes one channel of one member into the form that is kept: shrunk to the output size, or as stored."""

    def __init__(self, member: OpenMember, channel: Channel, view: View, settings: Settings) -> None:
        self.member, self.channel = member, channel
        self.is_video, self.is_depth = channel.feature.encoding == "video", view.group == "depth"
        self.shares_runs = self.is_video or member.source.shares_runs(channel.key)  # which the rest treats as video
        self._renderer = Renderer.of(view.size, settings.images)
        # Cropping after the resize rounds differently, and block order must not change an image.
        self._shrinks = not self.is_depth and (self.shares_runs or bool(settings.frame_cache) or not view.augmentation)
        self.cache: CachedCamera | None = None
        self.size = view.size if self._shrinks else None
        self.capacity = 0  # bytes of a frame; only where it may be kept
        if settings.frame_cache or (settings.order and settings.shuffle):
            with contextlib.suppress(DataError):
                size = self.size or first_size(member, channel, view)
                self.capacity = math.prod(size) * (4 if self.is_depth else 3)

    @property
    def frame_bytes(self) -> int:
        """What a frame takes by its declared shape: one that is smaller than the output is kept as stored."""
        shape = self.channel.feature.shape[:2]
        if (self.size is None and self.capacity) or len(shape) < 2 or None in shape:
            return self.capacity
        stored = shape[0] or 1, shape[1] or 1
        return 3 * math.prod(self._renderer.shrunk_size(stored) or stored)

    @property
    def _adds_neighbours(self) -> bool:
        return self.shares_runs and self.cache is not None and not self.cache.folder.is_paused

    def use_cache(self, folder: FrameFolder) -> None:
        renderer, column = self._renderer, self.channel.column
        pixels = self.size, renderer.fit, renderer.scaled_decode, kernel.kernel_name() == kernel.NUMPY
        size = "x".join(map(str, self.size)) if self.size else "as stored"
        description = {"dataset": self.member.source.folder.url, "camera": self.channel.key, "image_size": size}
        key = (
            self.member.content_key,
            self.member.camera_contents[self.channel.key],
            self.channel.key,
            pixels,
            *filter(None, [self.channel.orientation]),
        )
        self.cache = CachedCamera(folder, key, description, column.shape("values")[0], self.capacity)

    def frames_at(self, rows: np.ndarray) -> list[Frame]:
        """Those of these rows that have an image."""
        locators = self.channel.column.take("values", rows)
        stored = locators["length"] > 0
        return list(zip(rows[stored].tolist(), locators[stored].tolist(), strict=True))

    def uncached(self, frames: Sequence[Frame]) -> list[Frame]:
        return self.cache.missing(frames) if self.cache else list(frames)

    def with_neighbours(self, frames: Sequence[Frame]) -> list[Frame]:
        """While the cache fills, a miss brings in all frames with its key frame: most are decoded on the way anyway.

        The given frames come first.
        """
        if not self._adds_neighbours:
            return list(frames)
        found = dict(frames)
        for row, (offset, _, _, _, file) in frames:
            first = max(0, row - _NEIGHBOUR_ROWS)
            near = self.channel.column.rows("values", first, row + _NEIGHBOUR_ROWS)
            same = np.flatnonzero((near["offset"] == offset) & (near["file"] == file) & (near["length"] > 0))
            found.update(zip((first + same).tolist(), near[same].tolist(), strict=True))
        return list(found.items())

    def runs_of(self, frames: Sequence[Frame]) -> list[Locator]:
        """What `decode` will read."""
        locators = [locator for _, locator in frames]
        if self.is_video:
            return list(longest_runs(locators).values())
        return [own[0] for own in _by_run(locators)] if self.shares_runs else locators

    def decode(self, frames: Sequence[Frame], read: Read) -> list[np.ndarray | DataError]:
        values, key, locators = self.member.values, self.channel.key, [locator for _, locator in frames]
        if self.is_video:
            images = values.video_frames(key, locators, read, None if self.is_depth else self._renderer)
            return list(map(self.channel.upright, images))
        if not self.shares_runs:
            return [self._decoded(image) for image in values.unpack(key, locators, read(locators))]
        decoded: dict[Locator, Any] = {}
        for own in _by_run(locators):
            images = values.unpack_run(key, own, read(own[:1])[0])
            decoded.update(zip(own, map(self._decoded, images), strict=True))
        return [decoded[locator] for locator in locators]

    def keep(self, frames: Sequence[Frame], images: Sequence[Any]) -> list[tuple[int, Locator, np.ndarray]]:
        """Puts the sound frames into the cache, and returns those that it did not take."""
        sound = [(*frame, image) for frame, image in zip(frames, images, strict=True) if isinstance(image, np.ndarray)]
        return sound[self.cache.put(sound) :] if self.cache else sound

    def by_key_frame(self, frames: Sequence[Frame]) -> list[list[Frame]]:
        """Groups that `with_neighbours` can each widen by one key frame's frames. One group, where it adds none."""
        if not self._adds_neighbours:
            return [list(frames)]
        groups: dict[tuple[int, int], list[Frame]] = {}
        for frame in frames:
            groups.setdefault((frame[1][4], frame[1][0]), []).append(frame)
        return list(groups.values())

    def split(self, frames: Sequence[Frame]) -> Iterator[list[Frame]]:
        """Cuts frames in the order of their rows into tasks, such that no two decode from the same key frame."""
        task: list[Frame] = []
        for frame in frames:
            if len(task) >= _TASK_FRAMES and frame[1][0] != task[-1][1][0]:
                yield task
                task = []
            task.append(frame)
        if task:
            yield task

    def _decoded(self, image: Any) -> np.ndarray | DataError:
        if isinstance(image := self.channel.upright(image), DataError) or self.is_depth:
            return image
        try:
            return self._renderer.shrink(image) if self._shrinks else self._renderer.decode(image)
        except DataError as error:
            return error


class FrameReaders:
    """The readers of all members. A channel without one goes from its bytes straight into the batch."""

    def __init__(self, members: Sequence[OpenMember], planner: Planner, settings: Settings) -> None:
        self._planner = planner
        self._by_view: dict[tuple[int, int, str], FrameReader] = {}
        self.by_member: list[dict[FrameReader, list[int]]] = []  # each reader, and the views that it serves
        in_blocks = bool(settings.order and settings.shuffle)
        for number, member in enumerate(members):
            readers: dict[tuple[Any, ...], FrameReader] = {}
            self.by_member.append({})
            for view_number, view in enumerate(planner.views):
                for channel in view.channels(member):
                    is_shared = in_blocks and _is_worth_sharing(view, channel)
                    is_kept = view.group != "depth" and (is_shared or settings.frame_cache)
                    is_packed = channel.feature.encoding == "video" or member.source.shares_runs(channel.key)
                    if is_packed or (is_kept and not channel.in_index):
                        form = channel.key, view.size, view.augmentation is None, view.group == "depth"
                        reader = readers[form] = readers.get(form) or FrameReader(member, channel, view, settings)
                        self._by_view[number, view_number, channel.key] = reader
                        self.by_member[number].setdefault(reader, []).append(view_number)
        self.cache_bytes = 0  # that the run's frames take in the frame cache
        if settings.frame_cache:
            self._open_cache(FrameFolder(settings.frame_cache, settings.cache_dir))
        elif settings.shuffle and not in_blocks:
            for readers_of_member in self.by_member:
                _report_key_frames([one for one in readers_of_member if one.shares_runs and not one.is_depth])

    def of(self, member: int, view: int, channel: Channel) -> FrameReader | None:
        return self._by_view.get((member, view, channel.key))

    def frames_shown(self, member: int, rows_by_view: Sequence[np.ndarray]) -> dict[FrameReader, list[Frame]]:
        """Each reader's frames, in the order of their rows, given `Planner.image_rows`."""
        return {
            reader: reader.frames_at(np.unique(np.concatenate([rows_by_view[view] for view in views])))
            for reader, views in self.by_member[member].items()
        }

    def fill_cache(self, members: Sequence[OpenMember], threads: int, rank: int, ranks: int) -> int:
        """Decodes a rank's share of the frames that samples may show into the cache. Returns how many it lacks."""
        lacking = 0
        with StoppablePool(threads, "oxe-decode") as pool:
            for number, member in enumerate(members):
                start, stop = (member.frames * bound // ranks for bound in (rank, rank + 1))
                with progress(f"Caching the frames of {member.name}", stop - start, in_bytes=False) as advance:
                    for first in range(start, stop, _FILLED_AT_ONCE):
                        frames = np.arange(first, min(first + _FILLED_AT_ONCE, stop))
                        shown = self.frames_shown(number, self._planner.image_rows(member, frames))
                        for reader in (reader for reader in shown if reader.cache):
                            tasks = list(reader.split(reader.uncached(shown[reader])))
                            lacking += sum(pool.map(_fill, [reader] * len(tasks), tasks))
                        advance(len(frames))
        return lacking

    def _open_cache(self, folder: FrameFolder) -> None:
        needed: dict[Any, int] = {}
        held: dict[Any, int] = {}
        for reader in (reader for readers in self.by_member for reader in readers if not reader.is_depth):
            reader.use_cache(folder)
            assert reader.cache
            path, rows = reader.cache.path, reader.channel.column.shape("values")[0]
            needed[path] = min(
                rows * reader.frame_bytes, needed.get(path, 0) + reader.member.frames * reader.frame_bytes
            )
            held[path] = min(reader.cache.used, needed[path])
        total, lacking = sum(needed.values()), sum(needed.values()) - sum(held.values())
        self.cache_bytes = total
        room = max(0, min(folder.limit - folder.used(), folder.free))
        message = (
            f"The frame cache {folder.path} needs about {byte_size(total)} for this run. It holds "
            f"{byte_size(total - lacking)} of that, and has room for {byte_size(room)} more."
        )
        if lacking > room:
            message += (
                " Frames that do not fit are decoded each time: raise FrameCache's max_gb, give it a larger disk, "
                "or prune it with `oxe-loader cache`."
            )
        _log.log(logging.WARNING if lacking > 0.01 * total else logging.INFO, "%s", message)


def _is_worth_sharing(view: View, channel: Channel) -> bool:
    """A frame that will be cropped is kept whole, and fetching it costs half as much as the kernel's decoding."""
    is_quick = channel.feature.encoding == "jpeg" and kernel.decodes_jpeg()
    decoded_again = _QUICKER_TO_DECODE if is_quick and view.augmentation else 1
    return channel.feature.kind == "image" and view.slots > decoded_again


def _by_run(locators: Sequence[Locator]) -> list[list[Locator]]:
    runs: dict[tuple[int, int], list[Locator]] = {}
    for locator in locators:
        runs.setdefault((locator[4], locator[0]), []).append(locator)
    return list(runs.values())


def _fill(reader: FrameReader, frames: list[Frame]) -> int:
    if reader.cache and reader.cache.folder.is_paused:
        return len(frames)
    images = reader.decode(frames, reader.member.values.read_runs)
    return len(reader.keep(frames, images)) + sum(isinstance(image, DataError) for image in images)


def _report_key_frames(readers: Sequence[FrameReader]) -> None:
    """A frame costs all those from its key frame on, which is its place in its run."""
    costs = []
    for reader in readers:
        rows = reader.channel.column.shape("values")[0]
        firsts = np.random.default_rng(0).integers(rows, size=(_MEASURED_RUNS, 1))
        frames = reader.frames_at((firsts + np.arange(_MEASURED_ROWS)).ravel() % rows)
        costs.append(np.mean([locator[1] % 2**POSITION_BITS + 1 for _, locator in frames] or [0]))
    if costs and max(costs) > _FAR_APART:
        cause = "its videos' key frames are far apart" if readers[0].is_video else "its chunks hold many frames each"
        _log.warning(
            f"%s: {cause}, so each sample decodes about %d frames to show %d. Pass "
            "frame_cache=True to decode each frame only once, into about %s of disk.",
            readers[0].member.name,
            round(sum(costs)),
            len(costs),
            byte_size(sum(reader.member.frames * reader.frame_bytes for reader in readers)),
        )
