"""Digests of a fork's code, which tell its published functions from those that a user has added or edited."""

from __future__ import annotations

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from oxe_loader.compat.deferred import DeferredModule
from oxe_loader.processors.syntax import describe, is_docstring

# What we stand in for, below `prismatic/vla/datasets/rlds`: whole files, or some functions of a file.
_PIPELINE = {
    "dataset.py": None,
    "traj_transforms.py": None,
    "obs_transforms.py": None,
    "utils/data_utils.py": ("normalize_action_and_proprio", "get_dataset_statistics"),
}


def function_digest(function: Any) -> str | None:
    """Of its syntax, and that of all the functions that it calls. None if any of that cannot be known."""
    try:
        return _digest(list(_parts(function, set())))
    except (OSError, SyntaxError, TypeError):
        return None


def pipeline_digests(folder: Path) -> dict[str, str]:
    digests = {}
    for name, functions in _PIPELINE.items():
        statements = ast.parse((folder / name).read_bytes()).body if (folder / name).is_file() else []
        digests[name] = _digest([one for one in statements if not functions or getattr(one, "name", "") in functions])
    return digests


def is_identity(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_code == (lambda same: same).__code__.co_code


def _parts(function: Any, seen: set[Any]) -> Iterator[Any]:
    if not isinstance(function, FunctionType) or function.__closure__:
        raise TypeError
    seen.add(function)
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    if not isinstance(definition, ast.FunctionDef):
        raise TypeError
    yield from (definition.decorator_list, definition.args.defaults, definition.body)
    for name in sorted({node.id for node in ast.walk(ast.Module(definition.body, [])) if isinstance(node, ast.Name)}):
        value = function.__globals__.get(name)
        if isinstance(value, FunctionType):
            yield from () if value in seen else _parts(value, seen)
        elif isinstance(value, int | float | str):
            yield value
        elif value is not None and not isinstance(value, ModuleType | DeferredModule) and not _is_type(value):
            raise TypeError


def _is_type(value: Any) -> bool:
    return getattr(value, "__module__", None) == "typing"


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(describe(parts, _has_no_effect).encode()).hexdigest()[:12]


def _has_no_effect(node: Any) -> bool:
    """A docstring or a print, which changes no value."""
    value = node.value if isinstance(node, ast.Expr) else None
    return is_docstring(node) or (isinstance(value, ast.Call) and getattr(value.func, "id", "") == "print")
