"""The import hook that makes the old names in `trackway._aliases` work."""

import functools
import importlib
import importlib.machinery
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from trackway._aliases import ARGUMENTS, DICT_KEYS, MEMBERS, MODULES, NAMES, OFFERED_BY

Renames = Mapping[str, str]  # old to new

_PATCHED = {
    *OFFERED_BY,
    *(path.rpartition(".")[0] for path in MODULES),
    *(target.partition(":")[0] for target in (*MEMBERS, *ARGUMENTS, *DICT_KEYS)),
}


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def stored_keys(named_tuple: Any) -> tuple[str, ...]:
    """Its fields as a checkpoint spells them."""
    released = {new: old for old, new in getattr(named_tuple, "_renamed_fields", {}).items()}
    return tuple(released.get(field, field) for field in named_tuple._fields)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name in MODULES:
            return importlib.machinery.ModuleSpec(name, _MovedLoader())  # type: ignore[arg-type]
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _PATCHED else None
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _MovedLoader:
    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever it then finds in `sys.modules`.
        sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_old_attribute, module)
        for owner, name, renames in _entries(module, ARGUMENTS):
            _wrap(owner, name, _taking_old_arguments, renames)
        for owner, name, renames in _entries(module, DICT_KEYS):
            _wrap(owner, name, _with_old_keys, renames)
        for owner, name, renames in _entries(module, MEMBERS):
            _add_old_members(getattr(owner, name), renames)


def _old_attribute(module: ModuleType, name: str) -> Any:
    offered = OFFERED_BY.get(module.__name__, "").split()
    if name in offered:
        return pkgutil.resolve_name(NAMES[name])
    if (path := f"{module.__name__}.{name}") in MODULES:
        return importlib.import_module(path)
    if name == "__all__":  # for `from module import *`
        return [public for public in (*vars(module), *offered) if not public.startswith("_")]
    raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")


def _entries(
    module: ModuleType, table: Mapping[str, Renames]
) -> Iterator[tuple[Any, str, Renames]]:
    for target, renames in table.items():
        home, _, path = target.partition(":")
        if home == module.__name__:
            *owners, name = path.split(".")
            yield functools.reduce(getattr, owners, module), name, renames


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], renames: Renames) -> None:
    original = vars(owner)[name]
    if isinstance(original, classmethod | staticmethod):
        setattr(owner, name, type(original)(wrapper(original.__func__, renames)))
    else:
        setattr(owner, name, wrapper(original, renames))


def _renamed(values: Mapping[str, Any], renames: Renames) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in values.items()}


def _taking_old_arguments(function: Callable[..., Any], renames: Renames) -> Any:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **(keywords and _renamed(keywords, renames)))

    return call


def _with_old_keys(method: Callable[..., Any], renames: Renames) -> Any:
    @functools.wraps(method)
    def call(self: Any, inputs: Mapping[str, Any], *arguments: Any, **keywords: Any) -> Any:
        outputs = method(self, _renamed(inputs, renames), *arguments, **keywords)
        return outputs | {old: outputs[new] for old, new in renames.items()}

    return call


def _add_old_members(cls: Any, renames: Renames) -> None:
    def pair_up(owner: type) -> None:
        for old, new in renames.items():
            for defined, other in ((new, old), (old, new)):
                if defined in vars(owner) and other not in vars(owner):
                    setattr(owner, other, vars(owner)[defined])

    def init_subclass(subclass: Any, **keywords: Any) -> None:
        super(cls, subclass).__init_subclass__(**keywords)
        pair_up(subclass)

    pair_up(cls)
    cls.__init_subclass__ = classmethod(init_subclass)
    if fields := {old: new for old, new in renames.items() if new in getattr(cls, "_fields", ())}:
        cls._renamed_fields = fields
        for name in ("__new__", "_replace"):
            _wrap(cls, name, _taking_old_arguments, fields)
