"""Functions that a recipe names by import path, or that the Python API was given as themselves."""

import functools
import importlib
import importlib.util
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.base.digests import digest, file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.recipe.fields import Call
from shardmill.recipe.modules import RECIPE_FOLDERS, code_digest, import_beside, module_file

# What a user's code may raise. A stray `sys.exit()` must not end a build as if it had succeeded.
FAULTS = (Exception, SystemExit)


class Given(NamedTuple):
    key: str
    function: Callable[..., Any] | bytes  # pickled, if workers run it


# By the names that stand for them in the recipe that is being built.
GIVEN: ContextVar[Mapping[str, Given]] = ContextVar("given")


@dataclass(frozen=True)
class Function:
    """A picklable reference. `key` covers the code and the options, so an edit redoes the work."""

    name: str
    options: dict[str, Any]
    folder: Path | None  # the recipe's, for a module beside it
    key: str
    given: Callable[..., Any] | bytes | None = field(default=None, compare=False, repr=False)

    def load(self) -> Callable[..., Any]:
        try:
            function = self._object()
        except FAULTS as error:
            raise ShardmillError(f"{self.name} cannot be loaded: {type(error).__name__}: {error}") from None
        if not callable(function):
            raise ShardmillError(f"{self.name} is not a function.")
        return functools.partial(function, **self.options)

    def _object(self) -> Any:
        if self.given is not None:
            return _unpickled(self.given) if isinstance(self.given, bytes) else self.given
        name, attribute = self.name.split(":")
        module = import_beside(self.folder, name, self.key) if self.folder else importlib.import_module(name)
        return getattr(module, attribute)

    def failure(self, error: BaseException) -> ShardmillError:
        if isinstance(error, ShardmillError):
            return error
        return ShardmillError(f"{self.name} raised {type(error).__name__}: {error}")


def find_function(call: Call, folders: Sequence[Path]) -> Function:
    """Looks beside the recipe, then among installed packages, without running the module."""
    if given := GIVEN.get({}).get(call.function):
        return Function(call.function, call.options, None, digest(given.key, call.options), given.function)
    module_name = call.function.split(":")[0]
    for folder in folders:
        if module_file(folder, module_name):
            code = code_digest(folder, module_name)
            return Function(call.function, call.options, folder, digest(call.function, call.options, code))
    try:
        spec = importlib.util.find_spec(module_name)
    except ImportError:
        spec = None
    origin = Path(spec.origin or "") if spec else Path()
    depth = module_name.count(".") + (origin.name == "__init__.py")
    root = origin.parents[depth] if origin.is_file() else None
    if spec is None or spec.origin is None or root in RECIPE_FOLDERS:
        raise ShardmillError(
            f"{call.function}: there is no {module_name}.py beside the recipe, and no such installed module."
        )
    if root and module_file(root, module_name):
        code = code_digest(root, module_name, installed=True)
    else:  # compiled, or built in
        code = file_sha256(origin) if root else spec.origin
    return Function(call.function, call.options, None, digest(call.function, call.options, code))


_unpickled = functools.lru_cache(maxsize=16)(pickle.loads)
