"""A hash of a user's function, by which a run on the `stream` feed notices most edits as it resumes.

No hash of Python code is complete, so no cache is keyed on this. Saved runs hold its values.
"""

import contextlib
import dis
import functools
import hashlib
import importlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_LIBRARIES = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))


def function_hash(function: Any) -> str:
    """Covers its code, defaults and closure, and the values and helpers that it refers to.

    Installed libraries count by name alone, and files that it reads do not count.
    """
    digest = hashlib.sha256()
    for piece in _pieces(function, {}):
        digest.update(piece if isinstance(piece, bytes) else piece.encode())
        digest.update(b"\0")
    return digest.hexdigest()[:16]


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    if value is None or isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen[id(value)] = value  # Held, so that no later object takes over its id.
    yield type(value).__name__
    for part in _parts(value):
        yield from _pieces(part, seen)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return [
            value.shape,
            str(value.dtype),
            value.tolist() if value.dtype == object else value.tobytes(),
        ]
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property):
        return [getattr(value, "__func__", None), getattr(value, "fget", None)]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        members = vars(value).items()
        attributes = {
            k: v for k, v in members if not k.startswith("_") or isinstance(v, types.FunctionType)
        }
        return (
            [value.__qualname__, attributes, value.__bases__]
            if _is_own_class(value)
            else [value.__qualname__]
        )
    if _is_own_class(type(value)) and hasattr(value, "__dict__"):
        return [type(value), vars(value)]
    # A default repr holds an address, so such a value hashes differently in each process.
    return [repr(value), getattr(value, "__wrapped__", None)]


def _function_parts(function: types.FunctionType) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    if function.__code__.co_filename.startswith(_LIBRARIES):
        return [function.__module__, function.__qualname__, closure]
    names = sorted(_names(function.__code__))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    # `package.helpers.scale(x)` names modules and an attribute: the attribute is what may change.
    reached = [*used.values(), *closure, *_imported(function.__code__)]
    members = []
    for module in reached:  # The list grows as submodules turn up.
        if isinstance(module, types.ModuleType) and _is_own(module):
            attributes = [vars(module)[name] for name in names if name in vars(module)]
            reached += [m for m in attributes if not any(m is known for known in reached)]
            members += attributes
    return [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        closure,
        used,
        members,
    ]


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


def _imported(code: types.CodeType) -> Iterator[types.ModuleType]:
    """The modules that a function imports in its own body."""
    name = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            is_module = instruction.opname == "IMPORT_NAME"
            name = instruction.argval if is_module else name
            with contextlib.suppress(ImportError, TypeError, ValueError):
                yield importlib.import_module(name if is_module else f"{name}.{instruction.argval}")
        elif isinstance(instruction.argval, types.CodeType):
            yield from _imported(instruction.argval)


def _is_own(module: types.ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    path = path or next(iter(getattr(module, "__path__", ())), None)  # a folder with no __init__
    return module.__name__ == "__main__" if path is None else not path.startswith(_LIBRARIES)


def _is_own_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return module is None or _is_own(module)
