"""Whether a processor is still the published code that a fast path stands in for, with the same settings.

Comparing outputs cannot show that: an edit may act on one instruction only, or at random.
"""

from __future__ import annotations

import ast
import enum
import functools
import hashlib
import inspect
import operator
import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from oxe_loader.processors.syntax import describe

# `class_digest` of the forks' classes, which no package pins. Comments and layout do not count.
PUBLISHED = {
    # SpatialVLA e480753
    "e9d75e92ba446639",  # SpatialVLAProcessor
    "3978e48530abba1a",  # SpatialActionTokenizer
    "a36101adc4a1bb55",  # TranslationTokenizer
    "b8162ff45036d583",  # RotationTokenizer
    "c2bf80879c59fa8d",  # GripperTokenzier
    # OpenVLA c8f03f4, and OFT 213c5ff
    "bdf9c1d3d90da384",  # RLDSBatchTransform
    "2db49b3c1288027d",  # OFT's RLDSBatchTransform
    "93260b7a9b1b8f59",  # ActionTokenizer
    "c1191e08db9255b8",  # PrismaticImageProcessor
    "a4ccfda85ede2530",  # PromptBuilder
    "bd09262ee6c65850",  # PurePromptBuilder
    "bce9a45dcbd90512",  # VicunaV15ChatPromptBuilder
}
_LIBRARIES = {"transformers", "tokenizers", "huggingface_hub", "typing_extensions"}
_CALLED = ("__call__", "apply_transform", "cartesian_to_spherical", "add_turn", "get_prompt")
_NEVER_CALLED = ("__repr__", "__eq__", "decode", "batch_decode")
_LARGE = 256  # of a larger container, such as a vocabulary, only the length is watched


class NoFastPath(Exception):
    """Says why the real call is needed."""


class Snapshot:
    """Everything that can be reached from a processor. Raises `NoFastPath` where that holds unknown code."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self._seen: set[int] = set()
        self._classes: set[type] = set()
        self._containers: list[Collection[Any]] = []  # live views, whose entries are compared by identity
        self._globals: list[tuple[dict[str, Any], list[str]]] = []
        self._objects: list[Any] = []  # whose class may be swapped
        self._large: list[Collection[Any]] = []
        self._arrays: list[np.ndarray] = []
        self._tokenizers: list[tuple[Any, int, bool]] = []
        self._visit(processor)
        self._entries, self._values = self._read_entries(), self._read_values()

    def matches(self, processor: Any) -> bool:
        entries = self._read_entries()
        return (
            processor is self.processor
            and len(entries) == len(self._entries)
            and all(map(operator.is_, entries, self._entries))
            and self._read_values() == self._values
        )

    def _read_entries(self) -> list[Any]:
        entries: list[Any] = functools.reduce(operator.iadd, self._containers, [*map(type, self._objects)])
        for namespace, names in self._globals:
            entries += map(namespace.get, names)
        return entries

    def _read_values(self) -> list[Any]:
        values: list[Any] = [*map(len, self._large), *(array.tobytes() for array in self._arrays)]
        for backend, size, few_added in self._tokenizers:  # Rust objects, which have no attributes to watch
            steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
            values += [step.__getstate__() for step in steps if step is not None]
            values += [backend.id_to_token(size), _is_random(backend), few_added and backend.get_added_tokens_decoder()]
        return values

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or isinstance(value, str | int | float | enum.Enum):
            return
        self._seen.add(id(value))
        if isinstance(value, dict | list | tuple | set):
            self._visit_container(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, np.ndarray):
            self._arrays += [value] if value.size <= _LARGE else []
        elif isinstance(value, MethodType):
            self._visit(value.__self__)
            if not any(value.__func__ in _methods(kind).values() for kind in type(value.__self__).__mro__):
                raise NoFastPath(f"it holds the method {value.__name__}, which is not its class's")
        elif isinstance(value, FunctionType):
            if not _is_library_code(value):
                raise NoFastPath(f"it holds the function {value.__qualname__}")
        elif isinstance(value, type):
            self._visit_class(value)
        elif _package(type(value)) == "tokenizers" and hasattr(value, "get_added_tokens_decoder"):
            if _is_random(value):
                raise NoFastPath("its tokenizer draws at random")
            self._tokenizers.append((value, value.get_vocab_size(), len(value.get_added_tokens_decoder()) <= _LARGE))
        elif callable(value) or _package(type(value)) == "transformers":
            self._visit_class(type(value))
            self._objects.append(value)
            self._visit_container(getattr(value, "__dict__", {}).values())

    def _visit_container(self, entries: Collection[Any]) -> None:
        if len(entries) > _LARGE:
            self._large.append(entries)
            return
        self._containers.append(entries)
        for entry in list(entries):
            self._visit(entry)

    def _visit_class(self, leaf: type) -> None:
        for kind in leaf.__mro__:
            if _package(kind) in ("builtins", "abc", "typing") or kind in self._classes:
                continue
            self._classes.add(kind)
            methods = _methods(kind)
            if _package(kind) in _LIBRARIES:
                entry_points = [methods["__call__"]] if "__call__" in methods else []
                published = all(map(_is_library_code, methods.values())) and not _outside_helpers(entry_points)
            else:
                entry_points = [method for name, method in methods.items() if _runs_for_a_sample(kind, name)]
                published = class_digest(kind) in PUBLISHED
            if not published:
                raise NoFastPath(f"{kind.__name__} is edited, or of an unknown version")
            self._containers.append(vars(kind).values())
            self._globals += [(one.__globals__, _global_names(one)) for one in entry_points if inspect.isfunction(one)]


def class_digest(kind: type) -> str | None:
    """Of the class's name and of the syntax of its code that runs for a sample. None if that has no source."""
    used = {name: method for name, method in _methods(kind).items() if _runs_for_a_sample(kind, name)}
    parts = [kind.__name__]
    for name, function in {**used, **_outside_helpers(used.values())}.items():
        if not inspect.isfunction(function) or (syntax := _syntax(function.__code__)) is None:
            return None
        parts += [name, syntax]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _runs_for_a_sample(kind: type, name: str) -> bool:
    if name == "__init__":
        return "add_turn" in vars(kind)  # a prompt builder is made for each sample
    overrides = any(name in vars(base) for base in kind.__mro__[1:])
    return name in _CALLED or (overrides and name not in _NEVER_CALLED)


def _methods(kind: type) -> dict[str, Any]:
    found = {name: getattr(value, "__func__", value) for name, value in vars(kind).items()}
    return {name: value for name, value in found.items() if callable(value) and not isinstance(value, type)}


def _outside_helpers(functions: Iterable[Any]) -> dict[str, Any]:
    """The module-level functions that these name, other than the libraries' own."""
    named = {name: one.__globals__[name] for one in functions if inspect.isfunction(one) for name in _global_names(one)}
    return {name: value for name, value in named.items() if inspect.isfunction(value) and not _is_library_code(value)}


def _global_names(function: FunctionType) -> list[str]:
    return sorted({name for name in _names(function.__code__) if name in function.__globals__})


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


@functools.lru_cache(maxsize=1024)
def _syntax(code: CodeType) -> str | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return None
    return describe(tree)


def _is_library_code(function: Any) -> bool:
    """By where it was defined, since `functools.wraps` gives a patch the original's `__module__`."""
    if hasattr(function, "cache_info"):
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        return inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in _LIBRARIES or (package in sys.stdlib_module_names and package != "unittest")


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_random(backend: Any) -> bool:
    return bool(getattr(backend.model, "dropout", None) or getattr(backend.model, "alpha", None))
