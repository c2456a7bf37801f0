"""A fork's code as text that its layout, its comments and the version of Python do not change."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def describe(node: Any, is_ignored: Callable[[Any], bool] = is_docstring) -> str:
    """`ast.dump` without the ignored statements, and without the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return f"[{','.join(describe(one, is_ignored) for one in node if not is_ignored(one))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = ((name, value) for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({';'.join(f'{name}={describe(value, is_ignored)}' for name, value in fields)})"
