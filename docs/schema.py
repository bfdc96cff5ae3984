"""The recipe's JSON Schema, for editors: the models, and what the loader accepts besides. `generate.py` saves it."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from shardmill.recipe.model import Recipe
from shardmill.recipe.sets import SPECS

EXTENDS = "A recipe to start from: a YAML file relative to this one, or a built-in recipe's name."
_NAME = {"pattern": "^[A-Za-z0-9][A-Za-z0-9_]{0,63}$"}
# A string stands for their `path`, and a recipe that extends another replaces them whole.
_LOCATED = ("TokenizerSpec", "SourceSpec", "HeldOutSpec")


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def int_schema(self, schema: Any) -> dict[str, Any]:
        # The loader reads 1_000 as a number, but to an editor's YAML it is a string.
        return super().int_schema(schema) | {"type": ["integer", "string"], "pattern": "^[0-9][0-9_]*$"}


def recipe_schema() -> dict[str, Any]:
    specs = list(SPECS.values())
    models = [(model, "validation") for model in (Recipe, *specs)]
    whole = models_json_schema(models, schema_generator=_ForEditors)[1]["$defs"]  # type: ignore[arg-type]
    whole["SetSpec"] = {"anyOf": [_reference(spec.__name__) for spec in specs]}
    for name in _LOCATED:
        whole[name] = {"anyOf": [{"type": "string", "description": "Short for `{path: ...}`."}, whole[name]]}
    keys = whole["Recipe"]["properties"]
    keys["extends"] = {"type": "string", "description": EXTENDS}
    keys["name"] |= _NAME
    for section in ("sources", "lanes", "sets", "held_out"):
        keys[section]["propertyNames"] = _NAME
    partial = {f"Partial{name}": _partial(schema) for name, schema in whole.items() if name not in _LOCATED}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Shardmill recipe",
        "if": {"required": ["extends"]},
        "then": _reference("PartialRecipe"),
        "else": _reference("Recipe"),
        "$defs": whole | partial,
    }


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def _partial(schema: dict[str, Any]) -> dict[str, Any]:
    """As it may be written under `extends`: no key is required, and `null` removes one."""
    partial = {key: value for key, value in schema.items() if key not in ("required", "minProperties")}
    if "$ref" in schema and (name := schema["$ref"].rpartition("/")[2]) not in _LOCATED:
        partial |= _reference(f"Partial{name}")
    if "anyOf" in schema:
        partial["anyOf"] = [_partial(choice) for choice in schema["anyOf"]]
    if "properties" in schema:
        partial["properties"] = {key: _or_null(_partial(each)) for key, each in schema["properties"].items()}
    if isinstance(schema.get("additionalProperties"), dict):
        partial["additionalProperties"] = _or_null(_partial(schema["additionalProperties"]))
    return partial


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    notes = {key: schema[key] for key in ("description",) if key in schema}
    rest = {key: value for key, value in schema.items() if key not in ("description", "default")}
    choices = rest["anyOf"] if rest.keys() == {"anyOf"} else [rest]
    return notes | {
        "anyOf": [choice for choice in choices if choice != {"type": "null"}] + [{"type": "null"}]
    }
