"""CPU time for each sample's images against a library's decoder alone, and how far video's pixels are from FFmpeg's.

    python -m benchmarks.images --work DIR

It needs no peer and takes about two minutes. Each figure is the median of several turns, taken in rotation.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np

from benchmarks import corpora
from benchmarks.contenders import BATCH, CHUNK, IMAGE_SIZE, floor
from benchmarks.gil import gil_share
from oxe_loader import Augmentation, BlockOrder, FrameCache, FrameStream, ImageOptions
from oxe_loader.images import Renderer

TURNS = 5
SMALL = {"main": (120, 6), "vga": (24, 2), "av1": (4, 2)}  # episodes and clips

Work = Callable[[], int]  # does some samples, and returns their number


def _root(work: Path, name: str) -> Path:
    episodes, clips = SMALL[name]
    return corpora.ensure(work, replace(corpora.CORPORA[name], name=f"{name}-small", episodes=episodes, clips=clips))


def _stream(work: Path, name: str, **options: Any) -> FrameStream:
    mix = "lerobot" if name == "av1" else corpora.BRIDGE
    options = {"image_size": IMAGE_SIZE, "chunk": CHUNK, "augment": True, "cache_dir": work / "cache", **options}
    return FrameStream(_root(work, name), mix, threads=2, **options)


def _whole_pass(stream: FrameStream) -> int:
    return sum(len(batch["step"]) for batch in stream.batches(BATCH))


def _jpeg_decoder(work: Path, name: str, images: int) -> Work:
    folder = str(_root(work, name).parent / "images")
    samples = floor.build(folder, "simplejpeg", images - 1)
    next(samples)
    return lambda: sum(itertools.islice(samples, 600))


def _our_jpeg_decoder(work: Path, name: str) -> Work:
    """Whole images to RGB arrays, as the library gives them."""
    files = [path.read_bytes() for path in sorted((_root(work, name).parent / "images").iterdir())]
    decode = Renderer(None).decode
    return lambda: sum(1 for _ in map(decode, itertools.islice(itertools.cycle(files), 1200)))


def _video_decoder(work: Path, shuffled: bool) -> Work:
    with av.open(str(next(_root(work, "av1").rglob("*.mp4")))) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    keys = np.flatnonzero([packet.is_keyframe for packet in packets])
    runs = [packets[keys[keys <= last][-1] : last + 1] for last in range(len(packets))] if shuffled else [packets]
    context = av.CodecContext.create("libdav1d", "r")
    context.thread_count = 1

    def decode() -> int:
        for run in runs:
            for packet in [*run, None]:
                context.decode(packet)
            context.flush_buffers()
        return len(packets)

    return decode


def _microseconds(work: Work) -> float:
    begin = time.process_time()
    samples = work()
    return (time.process_time() - begin) / samples * 1e6


def _compare(title: str, decoder: Work, ways: dict[str, FrameStream | Work]) -> None:
    works = {"library alone": decoder}
    works |= {name: way if callable(way) else partial(_whole_pass, way) for name, way in ways.items()}
    for work in works.values():
        work()
    turns: dict[str, list[float]] = {name: [] for name in works}
    shares: dict[str, list[float]] = {name: [] for name in works}
    for _, (name, work) in itertools.product(range(TURNS), works.items()):
        shares[name].append(gil_share(lambda: turns[name].append(_microseconds(work)))["share"])  # noqa: B023
    alone = statistics.median(turns["library alone"])
    for name in works:
        spent, held = statistics.median(turns[name]), statistics.mean(shares[name])
        print(f"| {title}: {name} | {spent:,.0f} | {alone / spent:.0%} | {held:.1%} |", flush=True)


def _agreement(work: Path) -> None:
    stored, resized = (
        _stream(work, "av1", image_size=size, augment=False, shuffle=False) for size in (None, IMAGE_SIZE)
    )
    apart, out = [], np.empty((1, 3, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for whole, small in itertools.islice(zip(stored.batches(1), resized.batches(1), strict=True), 0, 300, 5):
        Renderer((IMAGE_SIZE, IMAGE_SIZE)).render([whole["images"]["primary"][0, 0].transpose(1, 2, 0)], out)
        apart.append(np.abs(out.astype(np.int16) - small["images"]["primary"][0]))
    mean, most, largest = np.mean(apart), np.percentile(apart, 99.9), np.max(apart)
    print(f"\nVideo from its planes, in grey levels: mean {mean:.2f}, 99.9th percentile {most:.0f}, largest {largest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the corpora and caches")
    work = parser.parse_args().work
    logging.disable(logging.WARNING)
    stream, blocks = partial(_stream, work), BlockOrder(shuffle_buffer_size=512)
    floats = {name: stream("main", images=ImageOptions(dtype=name, mean=0.5)) for name in ("float32", "bfloat16")}
    print("| Work | CPU microseconds a sample | Share of the library's rate | GIL |\n|---|--:|--:|--:|")
    ways = {"our decoder alone": _our_jpeg_decoder(work, "main"), "uint8": stream("main"), **floats}
    _compare("256x256 JPEG", _jpeg_decoder(work, "main", 1), ways)
    for history in 3, 7:
        past = partial(stream, "main", history=history, split="train[:25%]")
        ways = {"shuffled": past(), "blocks": past(order=blocks)}
        _compare(f"{history} past frames", _jpeg_decoder(work, "main", history + 1), ways)
    ways = {
        "our decoder alone": _our_jpeg_decoder(work, "vga"),
        "uint8": stream("vga"),
        "a crop of half the area": stream("vga", augment=Augmentation(crop_scale=(0.5, 0.5))),
        "scaled_decode": stream("vga", images=ImageOptions(scaled_decode=True)),
    }
    _compare("640x480 JPEG", _jpeg_decoder(work, "vga", 1), ways)
    _compare("AV1 from key frames", _video_decoder(work, True), {"shuffled": stream("av1")})
    ways = {"blocks": stream("av1", order=blocks), "cached": stream("av1", frame_cache=FrameCache(work / "frames"))}
    _compare("AV1 in order", _video_decoder(work, False), ways)
    _agreement(work)


if __name__ == "__main__":
    main()
