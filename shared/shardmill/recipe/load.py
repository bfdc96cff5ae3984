"""Finds a recipe, reads it from YAML, and refuses a wrong one in a sentence that a user can act on."""

import importlib.util
import os
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from shardmill.base.display import nearest
from shardmill.base.errors import ShardmillError
from shardmill.recipe.model import Recipe, check_references, with_default_lanes
from shardmill.recipe.publish import is_url
from shardmill.recipe.sets import SPECS, SetSpec, shrink
from shardmill.recipe.yaml_file import read_yaml

ENTRY_POINTS = "shardmill.recipes"


def packaged_folders() -> dict[str, Path]:
    from importlib.metadata import entry_points

    specs = {point.name: importlib.util.find_spec(point.value) for point in entry_points(group=ENTRY_POINTS)}
    return {name: Path(spec.origin).parent for name, spec in sorted(specs.items()) if spec and spec.origin}


def packaged_recipes() -> dict[str, Path]:
    """Each package's sample, or its real recipe under SHARDMILL_PROFILE=full."""
    profile = os.environ.get("SHARDMILL_PROFILE") or "sample"
    if profile not in ("sample", "full"):
        raise ShardmillError(f"SHARDMILL_PROFILE must be `sample` or `full`, not {profile!r}.")
    file = "recipe.yaml" if profile == "full" else "sample/recipe.yaml"
    return {name: folder / file for name, folder in packaged_folders().items()}


def own_files(folder: Path) -> list[Path]:
    files = sorted((folder / "recipes").glob("[!.]*"))  # macOS and editors leave hidden files beside them
    return [file for file in files if file.suffix.lower() in (".yaml", ".yml")]


def own_recipes(folder: Path) -> dict[str, Path]:
    return {file.stem: file for file in own_files(folder)}


def find_recipe(recipe: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """`recipe` is a YAML file, the name of one in `recipes/`, or the name of a built-in recipe."""
    return _find(os.path.expanduser(recipe), folder, own=True)


def load_recipe(recipe: str | Path) -> Recipe:
    path = find_recipe(recipe)
    return _validated(_read(path, ()), f"{path.name}: ")


def recipe_of(keys: dict[str, Any], folder: Path) -> Recipe:
    """The recipe that a file in `folder` with these keys would be. It takes `keys` apart."""
    return _validated(_located(keys, folder, ()), "The recipe: ")


def _validated(raw: dict[str, Any], prefix: str) -> Recipe:
    try:
        loaded = with_default_lanes(Recipe.model_validate(_with_destinations(raw)))
        check_references(loaded)
    except ValidationError as error:
        raise ShardmillError(prefix + explain(error, raw)) from None
    except ShardmillError as error:
        raise ShardmillError(f"{prefix}{error}") from None
    return _scaled(loaded)


def repo_variable(name: str) -> str:
    return f"SHARDMILL_{name.upper()}_REPO"


def url_variable(name: str) -> str:
    return f"SHARDMILL_{name.upper()}_URL"


def _find(recipe: str, folder: Path, own: bool) -> Path:
    if is_url(recipe):
        raise ShardmillError("A recipe must be a local file, not a URL. Download it first.")
    if (folder / recipe).is_file():
        return (folder / recipe).absolute()
    named = packaged_recipes() | (own_recipes(folder.absolute()) if own else {})
    if recipe not in named:
        raise ShardmillError(
            f"There is no recipe {recipe!r}. Give a YAML file, or one of: {', '.join(named)}."
            + nearest(recipe, named)
        )
    return named[recipe]


def _read(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise ShardmillError(f"{path.name} extends itself.")
    return _located(read_yaml(path), path.parent, (*children, path.resolve()))


def _located(raw: dict[str, Any], folder: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if raw.get("description", "") is None:  # typed, and left empty
        raw["description"] = ""
    if isinstance(raw.get("tokenizer"), str):
        raw["tokenizer"] = {"path": raw["tokenizer"]}
    located = [raw.get("tokenizer")]
    for section in ("sources", "held_out"):
        if isinstance(entries := raw.get(section), dict):
            entries |= {name: {"path": entry} for name, entry in entries.items() if isinstance(entry, str)}
            located += entries.values()
    for entry in located:
        if isinstance(entry, dict):
            entry["base"] = folder
    parent_name = raw.pop("extends", None)
    if parent_name is None:
        return raw | {"folders": [folder], "scale": 1.0}
    parent = _read(_find(str(parent_name), folder, own=False), children)
    return _merged(parent, raw) | {"folders": [folder, *parent["folders"]], "scale": 1.0}


def _merged(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge by key and `null` removes one. A mix, tokenizer or source is replaced whole."""
    merged = dict(parent)
    for key, value in child.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(parent.get(key), dict):
            merged[key] = value if key == "mix" or "base" in value else _merged(parent[key], value)
        else:
            merged[key] = value
    return merged


def _with_destinations(raw: dict[str, Any]) -> dict[str, Any]:
    name, publish = str(raw.get("name")), raw.get("publish", {})
    variables = {"repo": repo_variable(name), "url": url_variable(name)}
    given = {key: value for key, variable in variables.items() if (value := os.environ.get(variable))}
    return raw | {"publish": publish | given} if given and isinstance(publish, dict) else raw


def _scaled(recipe: Recipe) -> Recipe:
    text = os.environ.get("SHARDMILL_SCALE") or "1"
    try:
        scale = float(text)
    except ValueError:
        scale = 0
    if not 0 < scale <= 1:
        raise ShardmillError(f"SHARDMILL_SCALE must be a number above 0 and at most 1, not {text!r}.")
    if scale == 1 or recipe.sample:
        return recipe
    lanes = dict(recipe.lanes)
    for name, lane in recipe.lanes.items():
        if size := lane.max_tokens or lane.expected_tokens:
            lanes[name] = lane.but(max_tokens=shrink(size, scale))
    sets = {name: spec.scaled(scale) for name, spec in recipe.sets.items()}
    return recipe.but(lanes=lanes, sets=sets, scale=scale)


HIDDEN_KEYS = {"base", "folders", "scale"}
FUNCTION_KEYS = {"clean", "transform", "loader", "generator"}


def explain(error: ValidationError, raw: dict[str, Any]) -> str:
    # A mistyped key also makes the right one missing; the typo is the cause.
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    location = [part for part in first["loc"] if part != "[key]"]
    where = ".".join(map(str, location))
    if first["type"] == "extra_forbidden":
        known = _keys_at(location[:-1], raw)
        return f"unknown key `{where}`." + (
            nearest(str(location[-1]), known) or f" Known: {', '.join(known)}."
        )
    if first["type"] == "missing":
        return f"`{where}` is missing."
    if first["type"] == "value_error":
        return f"`{where}`: {first['msg'].removeprefix('Value error, ')}."
    if first["type"] == "model_type" and where.rpartition(".")[2] in FUNCTION_KEYS:
        several = " To apply several, write one function that calls them." * isinstance(first["input"], list)
        return f"`{where}` takes one function, as `module:name` or as `function` and `options`.{several}"
    wanted = (
        "should be a mapping of keys"
        if first["type"] == "model_type"
        else first["msg"].removeprefix("Input ")
    )
    given = "" if isinstance(first["input"], dict | list) else f", not {first['input']!r}"
    return f"`{where}`: {wanted}{given}."


def _keys_at(location: Sequence[str | int], raw: Any) -> list[str]:
    model: type[BaseModel] = Recipe
    in_mapping = False
    for part in location:
        raw = raw[part]
        if in_mapping:
            model, in_mapping = SPECS[raw["layout"]] if model is SetSpec else model, False
        else:
            annotation = model.model_fields[str(part)].annotation
            model, in_mapping = _models_in(annotation)[0], typing.get_origin(annotation) is dict
    return [key for key in model.model_fields if key not in HIDDEN_KEYS] + ["extends"] * (model is Recipe)


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in typing.get_args(annotation) for model in _models_in(argument)]
