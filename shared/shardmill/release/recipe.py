"""The recipe that a release was built from, and the keys in which two recipes differ."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

import orjson
from pydantic import BaseModel, Field
from pydantic_core import to_jsonable_python

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.errors import ShardmillError
from shardmill.base.models import Stored
from shardmill.recipe.fields import Call
from shardmill.recipe.functions import find_function
from shardmill.recipe.model import Recipe
from shardmill.recipe.publish import PublishSpec, is_url, shown_url
from shardmill.recipe.source import SourceSpec
from shardmill.recipe.urls import Url
from shardmill.release.index import Index
from shardmill.shard_formats.release import FORMAT
from shardmill.sources.domains import find_list

RECIPE_FILE = "shardmill.recipe.json"
HIDDEN = "(not recorded)"
LONGEST_SHOWN = 120

# Keys that decide no byte of a release. Of `publish`, only the card's keys do.
_OPERATIONAL = {"refresh", "keep_releases", "may_shrink"}
_CARD_KEYS = {"license", "language", "tags"}
_PATH_KEYS = {"path", "chat_template", "fallback_template", "block", "allow"}
_SECTIONS = {"sources", "lanes", "sets", "held_out"}
_ORDERED = {"sources", "sets", "held_out", "mix"}


@dataclass(frozen=True)
class Edit:
    """A key that differs."""

    key: str
    old: Any  # None where there was none
    new: Any

    def __str__(self) -> str:
        if self.key.rpartition(".")[0] in _SECTIONS:
            return f"{self.key}: {'added' if self.old is None else 'removed'}"
        old, new = ("none" if v is None else orjson.dumps(v).decode() for v in (self.old, self.new))
        return f"{self.key}: {_shortened(old)} -> {_shortened(new)}"

    def is_under(self, *keys: str) -> bool:
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys)


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_SHOWN else f"{text[:LONGEST_SHOWN]}..."


class ResolvedRecipe(Stored):
    """Every key that decides a release's bytes, after `extends`, defaults and `SHARDMILL_SCALE`."""

    format: int = FORMAT
    keys: dict[str, Any]
    # The dotted keys that were left at their defaults. A recipe from before such a key existed is no different.
    defaults: frozenset[str] = Field(frozenset(), exclude=True)

    @classmethod
    def of(cls, recipe: Recipe, workspace: Path | None = None) -> Self:
        """For a release, so without paths, URLs and the texts among functions' options, which may be secret.

        Given the `workspace`, it is for the local history, and tells those apart, and the functions' code too.
        """
        resolver = _Resolver(recipe, workspace)
        return cls(keys=resolver.model(recipe, ""), defaults=frozenset(resolver.defaults))

    @classmethod
    def in_release(cls, folder: Path) -> Self | None:
        """None if it holds none, as a public copy may not."""
        return cls.read(folder / RECIPE_FILE) if (folder / RECIPE_FILE).exists() else None

    def changes_to(self, new: "ResolvedRecipe") -> list[Edit]:
        return list(changed_settings(self.keys, new.keys, defaults=new.defaults))


def changed_settings(old: Any, new: Any, key: str = "", defaults: Collection[str] = ()) -> Iterator[Edit]:
    if key in _SECTIONS:
        old, new = old or {}, new or {}
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            if name in old or _joined(key, name) not in defaults:
                yield from changed_settings(old.get(name), new.get(name), _joined(key, name), defaults)
        if key.rpartition(".")[2] in _ORDERED and old.keys() == new.keys() and list(old) != list(new):
            yield Edit(key, list(old), list(new))
    elif old != new and _is_list_of_models(old) and _is_list_of_models(new):
        for at, before, after in _aligned(old or [], new or []):
            yield from changed_settings(before, after, _joined(key, at), defaults)
    elif old != new and key.rpartition(".")[0] in _SECTIONS:
        yield Edit(key, *(None if value is None else "present" for value in (old, new)))
    elif old != new:
        yield Edit(key, old, new)


def _is_list_of_models(value: Any) -> bool:
    return value is None or (
        isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)
    )


def _aligned(old: list[Any], new: list[Any]) -> Iterator[tuple[int, Any, Any]]:
    """Pairs the filters that are of one kind, so that adding one does not make all later ones differ."""
    import difflib

    kinds = difflib.SequenceMatcher(None, list(map(tuple, old)), list(map(tuple, new)), autojunk=False)
    for change, start, stop, new_start, new_stop in kinds.get_opcodes():
        if change == "equal":
            yield from zip(range(new_start, new_stop), old[start:stop], new[new_start:new_stop], strict=True)
        else:
            yield from ((at, old[at], None) for at in range(start, stop))
            yield from ((at, None, new[at]) for at in range(new_start, new_stop))


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def as_index_shows(index: Index, recipe: Recipe) -> tuple[ResolvedRecipe, ResolvedRecipe]:
    """For a release that holds no recipe: the keys that its index shows, and the same keys of `recipe`."""
    lanes = {name: lane for record in index.sets.values() for name, lane in record.lanes.items()}
    used = [name for name in lanes if name in recipe.lanes]
    held_out = {name: h for name, h in recipe.held_out.items() if name in index.held_out or not h.optional}
    common = ("name", "description", "seed", "sample", "scale")
    old = {
        **{key: getattr(index, key) for key in common},
        "lanes": {name: {"withhold": lanes[name].withheld} for name in used},
        "sets": {name: record.spec.model_dump(mode="json") for name, record in index.sets.items()},
        "held_out": {name: {"action": held.action} for name, held in index.held_out.items()},
    }
    new = {
        **{key: getattr(recipe, key) for key in common},
        "lanes": {name: {"withhold": recipe.withheld(name)} for name in used},
        "sets": {name: spec.model_dump(mode="json") for name, spec in recipe.sets.items()},
        "held_out": {name: {"action": held.action} for name, held in held_out.items()},
    }
    return ResolvedRecipe(keys=old), ResolvedRecipe(keys=new)


class _Resolver:
    def __init__(self, recipe: Recipe, workspace: Path | None) -> None:
        self._recipe, self._workspace = recipe, workspace
        self.defaults: set[str] = set()

    def model(self, model: BaseModel, key: str) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for name, field in type(model).model_fields.items():
            if field.exclude or name in _OPERATIONAL:
                continue
            if isinstance(model, PublishSpec) and name not in _CARD_KEYS:
                continue
            value, at = getattr(model, name), _joined(key, name)
            if name in _PATH_KEYS and value:
                resolved = self._paths(value, model.base if isinstance(model, SourceSpec) else None)
            elif isinstance(model, Call) and name == "options":
                resolved = self._options(value)
            else:
                resolved = self._value(value, at)
            if value == field.default:
                self.defaults.add(at)
            if value != field.default or resolved not in (None, "", [], {}):
                keys[name] = resolved
        if isinstance(model, Call) and self._workspace:
            keys["code"] = self._code(model)
        if isinstance(model, Url) and self._workspace:
            keys["domains"] = self._domains(model)
        return keys

    def _value(self, value: Any, key: str) -> Any:
        if isinstance(value, BaseModel):
            return self.model(value, key)
        if isinstance(value, dict):
            names = value if key.rpartition(".")[2] in _ORDERED else sorted(value)
            return {name: self._value(value[name], _joined(key, name)) for name in names}
        if isinstance(value, list | tuple):
            return [self._value(each, _joined(key, at)) for at, each in enumerate(value)]
        if isinstance(value, PurePath) or (isinstance(value, str) and _is_place(value)):
            return self._path(str(value), None)
        if isinstance(value, float) and value.is_integer():  # 50 and 50.0 are one value
            value = int(value)
        # JSON readers agree only on 64-bit numbers.
        return str(value) if isinstance(value, int) and abs(value) >= 1 << 63 else to_jsonable_python(value)

    def _paths(self, value: str | tuple[str, ...], base: Path | None) -> Any:
        if isinstance(value, str):
            return self._path(value, base)
        paths = [self._path(path, base) for path in value]
        return list(dict.fromkeys(paths))

    def _path(self, path: str, base: Path | None) -> str:
        if path.startswith("hf://"):
            return path
        if not self._workspace:
            return HIDDEN
        if is_url(path):
            return shown_url(path)
        if base and not path.startswith(("/", "~")):
            path = os.path.relpath(base / path, self._workspace)
        return f".../{PurePath(path).name} ({digest(ascii(path))[:8]})" if _is_place(path) else path

    def _options(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._options(value[name]) for name in sorted(value)}
        if isinstance(value, list):
            return list(map(self._options, value))
        if isinstance(value, str):
            return f"(text {digest(value)[:8]})" if self._workspace else HIDDEN
        return self._value(value, "")

    def _code(self, call: Call) -> str:
        try:
            return find_function(call.but(options={}), self._recipe.folders).key[:8]
        except ShardmillError:  # a build says why
            return "missing"

    def _domains(self, options: Url) -> str:
        try:
            files = [find_list(name, self._recipe.folders) for name in (*options.block, *options.allow)]
            return digest([bytes_digest(file.path.read_bytes()) for file in files])[:8]
        except (ShardmillError, OSError):  # a build says why
            return "missing"


def _is_place(text: str) -> bool:
    """Whether a text names something outside the recipe's folder."""
    return is_url(text) or (text.startswith(("/", "~/", "../")) and len(text) > 1)
