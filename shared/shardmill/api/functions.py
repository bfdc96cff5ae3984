"""A function that was passed as itself: a copy for the workers, and a key that changes when its results may.

The copy's own bytes would not do as the key. They hold the cell's number and the order of sets, so running a
cell again would tokenize everything again.
"""

import contextlib
import dis
import functools
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from shardmill.base.digests import bytes_digest, file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.recipe.functions import Given
from shardmill.recipe.modules import code_digest, module_file

LARGEST = 64 << 20  # bytes of a copy, which goes with every task
_CACHED: type[Any] = type(functools.cache(len))


def portable(function: Callable[..., Any], where: str) -> Given:
    stream = io.BytesIO()
    try:
        _Copier(stream).dump(function)
    except Exception as error:
        raise ShardmillError(
            f"`{where}` cannot be sent to a worker process: {error}. Open files and connections inside it."
        ) from None
    if len(copy := stream.getvalue()) > LARGEST:
        raise ShardmillError(
            f"`{where}` and the variables that it uses take over {LARGEST >> 20} MiB. Load them inside it."
        )
    key = bytes_digest(copy)  # never wrong, but seldom the same twice
    with contextlib.suppress(pickle.PicklingError, RecursionError, TypeError, ValueError):
        key = _key(function, {})
    return Given(key, copy)


class _Copier(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle sends a cached function by name, and a worker has no notebook to find it in."""
        if isinstance(value, _CACHED) and not _is_importable(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def _key(value: object, seen: dict[int, int]) -> str:
    stream = io.BytesIO()
    _Describer(stream, seen).dump(value)
    return bytes_digest(stream.getbuffer())


class _Describer(pickle.Pickler):
    """Writes what a value is, and leaves out where and when it was defined."""

    def __init__(self, stream: io.BytesIO, seen: dict[int, int]) -> None:
        super().__init__(stream, protocol=5)
        self.fast = True  # or the bytes would tell equal strings from identical ones
        self._seen = seen

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(_key(item, dict(self._seen)) for item in value)
        if isinstance(value, CodeType):
            arguments = [value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags]
            names = [value.co_names, value.co_varnames, value.co_freevars]
            return [value.co_code, value.co_exceptiontable, value.co_consts, arguments, names]
        if isinstance(value, classmethod | staticmethod | property | functools.cached_property):
            return [getattr(value, name, None) for name in ("__func__", "fget", "fset", "func")]
        if isinstance(value, ModuleType):
            return _module(value)
        if isinstance(value, FunctionType | type | _CACHED):
            return self._definition(value)
        return None

    def _definition(self, value: Any) -> list[Any]:
        if _is_importable(value):
            return [value.__qualname__, sys.modules[value.__module__]]
        if id(value) in self._seen:  # it refers to itself
            return [self._seen[id(value)]]
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, type):
            skipped = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")
            parts = {name: part for name, part in vars(value).items() if name not in skipped}
            return [value.__bases__, {n: p for n, p in parts.items() if not n.startswith("__dataclass_")}]
        if not isinstance(value, FunctionType):
            return [value.__wrapped__]
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, used]


def _is_importable(value: Any) -> bool:
    home = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
    if isinstance(value, type):
        return home is not None and "<locals>" not in value.__qualname__
    return getattr(home, value.__qualname__, None) is value


def _names(code: CodeType) -> list[str]:
    """The globals that it reads. `co_names` has attributes too, and `record.get` must not mean a global `get`."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)]


def _module(module: ModuleType) -> list[Any]:
    """A user's module counts as it is on disk and as it was imported, since a worker may run either."""
    file = Path(getattr(module, "__file__", None) or "")
    if not file.is_file():
        return [module.__name__]
    functions = [value for value in vars(module).values() if isinstance(value, FunctionType)]
    own = [function.__code__ for function in functions if function.__module__ == module.__name__]
    root = file.parents[min(module.__name__.count(".") + (file.name == "__init__.py"), len(file.parents) - 1)]
    is_own = not root.is_relative_to(sys.prefix) and not root.is_relative_to(sys.base_prefix)
    if is_own and module_file(root, module.__name__) == file:  # then the helpers that it imports count too
        return [module.__name__, code_digest(root, module.__name__, installed=True), own]
    return [module.__name__, file_sha256(file), own]
