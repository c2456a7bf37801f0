"""A digest of all that a function's results may depend on, so that an edit rebuilds the index and nothing else does.

It covers the function's instructions, constants, defaults and closure, and the globals, helpers and classes that it
reaches in the user's own code. Installed libraries count by name. Comments, docstrings, paths and line numbers do not
count. It is the same in every process, and on every machine with the same minor version of Python.
"""

from __future__ import annotations

import copyreg
import dis
import functools
import hashlib
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from oxe_loader.errors import ConfigError

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NAMED = (types.FunctionType, types.BuiltinFunctionType, type, np.ufunc)
_BOOKKEEPING = {
    "__dict__", "__doc__", "__module__", "__weakref__", "__firstlineno__", "__annotations__", "__annotate_func__",
    "__dataclass_fields__", "__dataclass_params__", "__slotnames__", "_abc_impl",
}  # fmt: skip


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def fingerprint(function: Any) -> str:
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    try:
        return _Walk(str(getattr(inner, "__module__", "")).partition(".")[0]).visit(function)
    except RecursionError:
        raise ConfigError(
            f"{function!r} reaches too many objects for its edits to be tracked. "
            'Register it with fingerprint="1", and change that text whenever you change the function.'
        ) from None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, types.CodeType):
            yield from _instructions(instruction.argval)


class _Walk:
    def __init__(self, package: str) -> None:
        self._package = package  # the function's own package is the user's, even if it is installed
        self._open: list[int] = []
        self._names: frozenset[str] = frozenset()  # all that the function being read mentions
        self._functions: dict[Any, str] = {}

    def visit(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) in self._open:
            return f"cycle {self._open[::-1].index(id(value))}"
        self._open.append(id(value))
        try:
            return digest(self._describe(value))
        finally:
            self._open.pop()

    def _is_users(self, module: str | None, file: str | None = None) -> bool:
        package = (module or "").partition(".")[0]
        if package in sys.stdlib_module_names and (file or self._file(module)).startswith(_STANDARD_LIBRARY):
            return False
        if package in ("builtins", "oxe_loader", "numpy") or package in sys.builtin_module_names:
            return False
        return package == self._package or "-packages" not in (file or self._file(module))

    @staticmethod
    def _file(module: str | None) -> str:
        return getattr(sys.modules.get(module or ""), "__file__", None) or ""

    def _all(self, values: Any) -> list[str]:
        return [self.visit(value) for value in values]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            content = self._all(value.flat) if value.dtype == object else hashlib.sha256(value.tobytes()).hexdigest()
            return str(value.dtype), value.shape, content
        if type(value) in (list, tuple):
            return type(value).__name__, self._all(value)
        if type(value) in (set, frozenset):
            return "set", sorted(self._all(value))
        if type(value) in (dict, types.MappingProxyType):
            return "dict", [self._all(pair) for pair in value.items()]
        if isinstance(value, types.CodeType):
            return self._code(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, types.MethodType):
            return self._all([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod):
            return self.visit(value.__func__)
        if isinstance(value, property):
            return self.visit(value.fget)
        if isinstance(value, types.FunctionType) and self._is_users(value.__globals__.get("__name__")):
            return self._function(value)
        if isinstance(value, type) and self._is_users(value.__module__):
            members = {name: member for name, member in sorted(vars(value).items()) if name not in _BOOKKEEPING}
            return self._all([value.__bases__, members])
        wrapped = None if isinstance(value, type) else getattr(value, "__wrapped__", None)
        if isinstance(value, _NAMED) or wrapped is not None:
            # A library's wrapper or combinator may hold the user's functions.
            cells = value.__closure__ if isinstance(value, types.FunctionType) and wrapped is None else None
            return getattr(value, "__name__", ""), self.visit(wrapped), self._all(map(self._content, cells or ()))
        return self._instance(value)

    def _code(self, code: types.CodeType) -> Any:
        steps = [
            # Python 3.11 leaves the names of keyword arguments out of `argval`.
            (step.opname, self.visit(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval))
            for step in dis.get_instructions(code)
        ]
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return arguments, steps, getattr(code, "co_exceptiontable", b"")

    def _function(self, function: types.FunctionType) -> str:
        if function not in self._functions:
            steps = list(_instructions(function.__code__))
            outer, self._names = self._names, frozenset(step.argval for step in steps if step.opcode in dis.hasname)
            loaded = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
            scope = function.__globals__
            reached = {name: scope[name] for name in loaded if name in scope and not name.startswith("__")}
            imported = [self._imported(step.argval, scope) for step in steps if step.opname == "IMPORT_NAME"]
            cells = [self._content(cell) for cell in function.__closure__ or ()]
            defaults = [function.__defaults__, function.__kwdefaults__]
            parts = [function.__code__, reached, imported, cells, defaults, vars(function)]
            self._functions[function] = self.visit(parts)
            self._names = outer
        return self._functions[function]

    @staticmethod
    def _content(cell: types.CellType) -> Any:
        try:
            return cell.cell_contents
        except ValueError:  # not assigned yet
            return None

    def _imported(self, name: str, scope: Mapping[str, Any]) -> list[types.ModuleType]:
        """The user's modules that an import inside a function may mean, with the submodules that it may take."""
        modules = []
        for candidate in (name, f"{scope.get('__package__') or ''}.{name}".strip(".")):
            try:
                top = importlib.util.find_spec(candidate.partition(".")[0])
                if top is not None and self._is_users(candidate, top.origin):
                    modules.append(__import__(candidate, fromlist=sorted(self._names) or ["__name__"]))
            except (ImportError, ValueError):
                continue
        return modules

    def _module(self, module: types.ModuleType) -> Any:
        if not self._is_users(module.__name__, getattr(module, "__file__", None)):
            return module.__name__
        members = vars(module)
        return self.visit({name: members[name] for name in sorted(self._names) if name in members and name[:2] != "__"})

    def _instance(self, value: Any) -> Any:
        """An object counts by its class and by what a copy of it would be made from."""
        try:
            reduce = copyreg.dispatch_table.get(type(value))
            recipe = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # locks, open files and the like
            recipe = (None, getattr(value, "__dict__", None) if self._is_users(type(value).__module__) else None)
        state = [recipe] if isinstance(recipe, str) else recipe[1:]
        return self._all([type(value), *(list(part) if isinstance(part, Iterator) else part for part in state)])
