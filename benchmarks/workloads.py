"""What is measured: each workload's corpus and contenders."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import corpora
from benchmarks.contest import Contender
from oxe_loader.config.cpus import available_cpus

PACKAGE = "benchmarks.contenders"
LEROBOT_FOLDER = "lerobot"


@dataclass(frozen=True)
class Bench:
    """One run's folders and peers."""

    work: Path
    scratch: Path  # empty when the run begins, so that the first start of each loader is cold
    quick: bool = False
    spatialvla: Path | None = None
    forks_python: str | None = None
    lerobot_python: str | None = None
    openvla: Path | None = None
    oft: Path | None = None
    vocabulary: Path | None = None

    def corpus(self, name: str) -> corpora.Corpus:
        return corpora.CORPORA[name].quick() if self.quick else corpora.CORPORA[name]

    def root(self, name: str) -> Path:
        return corpora.ensure(self.work, self.corpus(name))

    def ours(self, name: str, corpus: str, door: str = "loader", history: int = 0, **options: Any) -> Contender:
        cache, settings = self.scratch / f"ours-{corpus}", self.corpus(corpus)
        if settings.layout == "mixture":
            mix: Any = list(corpora.facts_of(self.root(corpus))["weights"].items())
        else:
            mix = corpora.BRIDGE if settings.layout == "bridge" else LEROBOT_FOLDER
        options.update(door=door, root=str(self.root(corpus)), cache=str(cache), mix=mix, history=history)
        options.update(size=[settings.height, settings.width])
        return Contender(name, f"{PACKAGE}.ours", options, cache=cache, restart=True)

    def question(self, name: str, question: str, corpus: str, door: str = "loader") -> Contender:
        ours = self.ours(name, corpus, door)
        options = {**ours.options, "question": question, "quick": self.quick}
        return Contender(name, f"{PACKAGE}.ours_probes", options, probe_only=True)

    @property
    def processing(self) -> dict[str, str]:
        """The environment of a contender with a processor. Without USE_TF, transformers would import TensorFlow."""
        return {"BENCHMARK_VOCABULARY": str(self.vocabulary or ""), "USE_TF": "0"}

    def under_fork(self, fork: str, name: str, module: str, cache: str, corpus: str, **options: Any) -> list[Contender]:
        checkout = getattr(self, fork)
        if checkout is None or self.forks_python is None:
            return []
        options.update(root=str(self.root(corpus)), cache=str(self.scratch / cache))
        environment = {"PYTHONPATH": str(checkout), "GLOO_SOCKET_IFNAME": "lo", **self.processing}
        python = self.forks_python
        return [Contender(name, f"{PACKAGE}.{module}", options, python, environment, self.scratch / cache, slow=True)]


def _rlds(bench: Bench, corpus: str, history: int = 0, is_main: bool = False) -> list[Contender]:
    root = bench.root(corpus)
    contenders = [
        bench.ours("ours", corpus, "drop-in", history),
        bench.ours("ours-loader", corpus, history=history),
        bench.ours("ours-workers", corpus, history=history, workers=2),
    ]
    for name in ("spatialvla",) if history else ("spatialvla", "spatialvla-no-goal"):
        options = {"history": history, "quick": bench.quick, "goal": name == "spatialvla"}
        peers = bench.under_fork("spatialvla", name, "spatialvla", f"spatialvla-{corpus}", corpus, **options)
        contenders += [replace(peer, restart=is_main) for peer in peers]
    if find_spec("tensorflow") and not history:
        options = {key: contenders[0].options[key] for key in ("root", "size", "history")}
        options.update(encoding=bench.corpus(corpus).encoding, quick=bench.quick)
        for name in ("tfdata", "tfdata-stock") if is_main else ("tfdata",):
            contenders.append(Contender(name, f"{PACKAGE}.tfdata", {**options, "stock": name != "tfdata"}))
    options = {"images": str(root.parent / "images"), "history": history}
    contenders.append(Contender("floor", f"{PACKAGE}.floor", options, tuned=True, processes=available_cpus()))
    if is_main:
        contenders.append(Contender("bare-torch", f"{PACKAGE}.bare_torch", probe_only=True))
    return contenders


def _loader(bench: Bench) -> list[Contender]:
    return [
        bench.ours("ours-frames", "main", "frames"),
        bench.ours("ours-loader", "main"),
        bench.ours("ours-workers", "main", workers=2),
        bench.ours("ours-mixture", "mixture"),
        bench.question("resume", "resume", "main"),
        bench.question("shares", "shares", "mixture"),
        bench.question("gil-drop-in", "gil", "main", "drop-in"),
        bench.question("gil-loader", "gil", "main"),
    ]


def _spatialvla(bench: Bench) -> list[Contender]:
    def contender(name: str, module: str, cache: str = "ours", **options: Any) -> list[Contender]:
        return bench.under_fork("spatialvla", name, module, f"{cache}-instructions", "instructions", **options)

    return [
        *contender("ours", "ours", door="drop-in", mix=None, history=0, size=None),
        *contender("ours-processed", "ours_processed", workers=None),
        *contender("ours-processed-workers", "ours_processed", workers=2),
        *contender("fork-processed", "spatialvla_processed", "spatialvla", quick=bench.quick),
    ]


def _openvla(bench: Bench, fork: str, corpus: str, mix: str) -> list[Contender]:
    def contender(name: str, loader: str, cache: str) -> list[Contender]:
        return bench.under_fork(
            fork, name, "openvla", f"{cache}-{corpus}", corpus, mix=mix, loader=loader, quick=bench.quick
        )

    return [
        *contender("ours-bare", "bare", "ours"),
        *contender("ours-processed", "ours", "ours"),
        *contender("fork-processed", "fork", fork),
    ]


def _model_inputs(bench: Bench) -> list[Contender]:
    bare = replace(bench.ours("ours-loader", "instructions"), restart=False)
    contenders = [bare, replace(bare, name="ours-float32", options={**bare.options, "as_float": True})]
    for family in ("paligemma", "qwen") if find_spec("transformers") else ():
        options = {"family": family, **{key: bare.options[key] for key in ("root", "cache", "mix")}}
        module = f"{PACKAGE}.ours_transformers"
        contenders.append(
            replace(bare, name=f"ours-{family}", module=module, options=options, environment=bench.processing)
        )
    return contenders


def _lerobot(bench: Bench, corpus: str) -> list[Contender]:
    contenders = [
        bench.ours("ours-loader", corpus),
        bench.ours("ours-workers", corpus, workers=2),
        bench.ours("ours-plain", corpus, plain=True),
    ]
    contenders = [replace(ours, slow=corpus == "av1") for ours in contenders]
    cache = bench.scratch / f"lerobot-{corpus}"
    for name, plain in (("lerobot", False), ("lerobot-plain", True)) if bench.lerobot_python else ():
        shared = {key: contenders[0].options[key] for key in ("root", "size")}
        contenders.append(
            Contender(
                name,
                f"{PACKAGE}.lerobot_dataset",
                {**shared, "plain": plain, "quick": bench.quick},
                str(bench.lerobot_python),
                {"HF_HOME": str(cache), "HF_DATASETS_CACHE": str(cache)},
                cache,
                restart=True,
                tuned=True,
                slow=True,
            )
        )
    return contenders


@dataclass(frozen=True)
class Workload:
    title: str
    corpora: tuple[str, ...]
    contenders: Callable[[Bench], list[Contender]]


WORKLOADS = {
    "main": Workload("256x256 JPEG", ("main",), lambda bench: _rlds(bench, "main", is_main=True)),
    "history": Workload("256x256 JPEG, 3 past frames", ("main",), lambda bench: _rlds(bench, "main", history=3)),
    "loader": Workload("Batches, mixtures, resume and the GIL", ("main", "mixture"), _loader),
    "processor": Workload("256x256 JPEG, with SpatialVLA's processor", ("instructions",), _spatialvla),
    "openvla": Workload(
        "256x256 JPEG, with OpenVLA's transform and collator",
        ("instructions",),
        lambda bench: _openvla(bench, "openvla", "instructions", corpora.BRIDGE),
    ),
    "oft": Workload(
        "Two 256x256 JPEGs, with OFT's transform and collator",
        ("libero",),
        lambda bench: _openvla(bench, "oft", "libero", corpora.LIBERO),
    ),
    "inputs": Workload("256x256 JPEG, as float32 and through transformers", ("instructions",), _model_inputs),
    "vga": Workload("640x480 JPEG", ("vga",), lambda bench: _rlds(bench, "vga")),
    "png": Workload("256x256 PNG", ("png",), lambda bench: _rlds(bench, "png")),
    "av1": Workload("LeRobot, 640x480 AV1", ("av1",), lambda bench: _lerobot(bench, "av1")),
    "parquet": Workload("LeRobot, 256x256 PNG in parquet", ("parquet",), lambda bench: _lerobot(bench, "parquet")),
}

LABELS = {
    "ours": "oxe_loader: OpenXIterableDataset",
    "ours-frames": "oxe_loader: FrameDataset",
    "ours-loader": "oxe_loader: make_dataloader",
    "ours-workers": "oxe_loader: make_dataloader, 2 workers",
    "ours-mixture": "oxe_loader: make_dataloader, the mixture",
    "ours-plain": "oxe_loader: no resize or augmentation",
    "ours-bare": "oxe_loader: RLDSDataset's frames",
    "ours-processed": "oxe_loader: with the processor",
    "ours-processed-workers": "oxe_loader: with the processor, 2 workers",
    "ours-float32": "oxe_loader: float32 pixels",
    "ours-paligemma": "oxe_loader: PaliGemma's processor",
    "ours-qwen": "oxe_loader: Qwen-VL's processor",
    "fork-processed": "the fork's loader with the processor",
    "spatialvla": "SpatialVLA as shipped",
    "spatialvla-no-goal": "SpatialVLA without its goal image",
    "tfdata": "tuned tf.data",
    "tfdata-stock": "tuned tf.data with TensorFlow's own resize",
    "floor": "floor: a library's decoding alone",
    "lerobot": "LeRobotDataset",
    "lerobot-plain": "LeRobotDataset: no resize or augmentation",
    "bare-torch": "bare import of torch",
    "resume": "resume",
    "shares": "shares of the mixture",
    "gil-drop-in": "GIL share, OpenXIterableDataset",
    "gil-loader": "GIL share, make_dataloader",
}
