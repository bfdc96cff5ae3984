"""A recipe as Python gives it: a file, or a dict that may hold data and functions."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardmill.base.errors import ShardmillError
from shardmill.recipe.functions import GIVEN, Given
from shardmill.recipe.load import find_recipe, load_recipe, recipe_of
from shardmill.recipe.model import Recipe

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]


@contextlib.contextmanager
def open_recipe(recipe: RecipeLike, folder: Path) -> Iterator[tuple[Recipe, Path | None]]:
    """With its file, if it has one. A dict's data and functions can be found for as long as it is open."""
    if isinstance(recipe, str | os.PathLike):
        file = find_recipe(recipe, folder)
        yield load_recipe(file), file
        return
    if not isinstance(recipe, Mapping):
        raise ShardmillError(f"A recipe is a YAML file's path or a dict, not a {type(recipe).__name__}.")
    objects = _Objects()
    loaded = recipe_of(objects.replace(recipe, ()), folder)
    token = GIVEN.set(objects.given)
    try:
        yield loaded, None
    finally:
        GIVEN.reset(token)


class _Objects:
    """Copies a recipe with a name in the place of each object that YAML could not hold."""

    def __init__(self) -> None:
        self.given: dict[str, Given] = {}

    def replace(self, value: Any, at: tuple[str, ...]) -> Any:
        if len(at) == 2 and at[0] in ("sources", "held_out"):
            value = self._source(value, at)
        if isinstance(value, Mapping):
            return {key: self.replace(item, (*at, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.replace(item, (*at, str(number))) for number, item in enumerate(value)]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return self._function(value, at) if callable(value) else value

    def _source(self, value: Any, at: tuple[str, ...]) -> Any:
        """Data is read as a loader's records are, so the store addresses it by content."""
        from shardmill.api.memory import is_data, records_of

        where = ".".join(at)
        if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike):
            raise ShardmillError(
                f"`{where}`: write {{'path': [...]}} for files, or {{'data': [...]}} for texts."
            )
        if hasattr(value, "column_names") and isinstance(value, Mapping):
            raise ShardmillError(f"`{where}` has the splits {', '.join(value)}. Give one of them.")
        keys = {"data": value} if is_data(value) else value
        if not isinstance(keys, Mapping) or "data" not in keys:
            return value
        keys = dict(keys)
        data = keys.pop("data")
        if not is_data(data):
            raise ShardmillError(
                f"`{where}.data` is a {type(data).__name__}. Give a DataFrame, one split's Dataset, an Arrow "
                "table, or a list of dicts or of texts."
            )
        if others := sorted({"path", "loader", "generator"} & keys.keys()):
            raise ShardmillError(f"`{where}`: give one of `data` and `{others[0]}`.")
        name = self._add("memory", at[1], Given("", lambda folder, cache: records_of(data)))
        return keys | {"loader": name}

    def _function(self, function: Callable[..., Any], at: tuple[str, ...]) -> str:
        from shardmill.api.functions import portable

        if "options" in at[2:]:
            raise ShardmillError(f"`{'.'.join(at)}`: options are JSON. Bind this one with functools.partial.")
        # A loader runs in this process on every build, so it may hold a connection, and needs no key.
        given = Given("", function) if "loader" in at[2:] else portable(function, ".".join(at))
        named = getattr(function, "func", function)
        return self._add("python", getattr(named, "__name__", type(named).__name__), given)

    def _add(self, module: str, label: str, given: Given) -> str:
        word = re.sub(r"\W", "", label, flags=re.ASCII)
        name = f"{module}:{word if word.isidentifier() else '_' + word}"
        while name in self.given:
            name += "_"
        self.given[name] = given
        return name
