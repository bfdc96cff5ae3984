"""Rewrites what is made from the code: `python docs/generate.py`.

That is the recipe's JSON Schema, and whatever stands between `<!-- KIND: ... -->` and `<!-- end -->` in these pages.
"""

import ast
import functools
import inspect
import itertools
import json
import pkgutil
import re
import tempfile
import textwrap
from pathlib import Path
from typing import Any

import typer

from docs.schema import recipe_schema
from shardmill.base.models import json_bytes
from shardmill.base.reasons import STAGES
from shardmill.cli.app import make_app
from shardmill.cli.help import describe, usage
from shardmill.dagster import definitions
from shardmill.recipe.schema import SCHEMA_FILE
from shardmill.recipe.sets import SetSpec
from shardmill.release.findings import DESCRIPTIONS
from shardmill.tokenizing.chat.shapes import COLUMNS
from shardmill.tokenizing.chat.shapes.turns import LOSS_FLAGS, SPEAKERS

PAGES = sorted(Path(__file__).parent.rglob("*.md"))
BLOCK = re.compile(r"(<!-- (?!end)(\w+)(?:: (.+?))? -->\n).*?(<!-- end -->)", re.DOTALL)
SCHEMA = recipe_schema()
TYPES = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "object": "mapping",
}
# What is limited, the constant in `shardmill` that limits it, and its unit.
LIMITS = [
    ("A recipe", "recipe.yaml_file:MAX_BYTES", "bytes"),
    ("A record", "sources.formats.base:MAX_RECORD_BYTES", "bytes"),
    ("A JSON record's depth", "sources.formats.base:MAX_DEPTH", "levels"),
    ("A workbook", "sources.unpacking:LARGEST_WORKBOOK", "bytes"),
    ("Archives within archives", "sources.archives:DEEPEST", "levels"),
    ("A web page", "sources.formats.html:MAX_PAGE_BYTES", "bytes"),
    ("A web page's depth", "sources.formats.html:MAX_DEPTH", "levels"),
    ("A list of domains", "sources.domains:MOST_LINES", "lines"),
    ("A held-out entry", "lanes.held_out:MAX_CHARACTERS", "characters"),
    ("A conversation, without `long: split`", "tokenizing.chat.encoder:MOST_PARTS", "parts"),
    ("A filter's `function`", "filters.chain:MOST_REASONS", "reasons"),
    ("A function in a dict recipe, with its variables", "api.functions:LARGEST", "bytes"),
    ("A `packed` shard", "recipe.sets:MOST_SLOTS", "slots"),
    ("A `rows` shard", "recipe.sets:MAX_SHARD_SLOTS", "slots"),
    ("`shardmill log`", "building.kept:MOST_ENTRIES", "entries"),
    ("A file on the Hub", "hub.limits:FILE_BYTES", "bytes"),
    ("A folder on the Hub", "hub.limits:FOLDER_ENTRIES", "entries"),
    ("A commit on the Hub", "hub.limits:COMMIT_FILES", "files"),
]
# A recipe with every kind of asset. Its names are shown in angle brackets.
EVERY_ASSET = {
    "name": "NAME",
    "tokenizer": {"train": {"vocab_size": 1000}},
    "sources": {"SOURCE": "a.jsonl"},
    "held_out": {"ENTRY": "b.jsonl"},
    "lanes": {"LANE": {"source": "SOURCE"}},
    "sets": {"SET": {"layout": "flat"}},
    "publish": {"url": "s3://bucket/name"},
}
PARTS = ("messages", "prompt", "context", "history", "response", "chosen", "reasoning", "system", "tools")
INPUTS = {"NAME_source_SOURCE": "A source", "NAME_held_out_ENTRY": "A held-out text"}


def generated() -> dict[Path, str]:
    def fill(block: re.Match[str]) -> str:
        return f"{block[1]}{KINDS[block[2]](*filter(None, [block[3]]))}\n{block[4]}"

    pages = {page: BLOCK.sub(fill, page.read_text("utf-8")) for page in PAGES}
    return {SCHEMA_FILE: json_bytes(SCHEMA).decode(), **pages}


def keys_table(which: str) -> str:
    """`which` is a model's name, or `A - B` for the keys of A that B lacks."""
    return _keys(*map(_model, which.split(" - ")))


def _keys(model: dict[str, Any], *others: dict[str, Any]) -> str:
    rows = [
        (f"`{key}`", _type(entry), _default(entry, key in model.get("required", ())), entry["description"])
        for key, entry in model["properties"].items()
        if not any(key in other["properties"] for other in others)
    ]
    return _table(("Key", "Value", "Default", "Meaning"), rows)


def _model(name: str) -> dict[str, Any]:
    definition = SCHEMA["$defs"][name]
    if name == "SetSpec":  # the keys that every layout has
        return SetSpec.model_json_schema()
    return definition.get("anyOf", [definition])[-1]


def _type(entry: dict[str, Any]) -> str:
    if "anyOf" in entry:
        choices = dict.fromkeys(_type(each) for each in entry["anyOf"] if each.get("type") != "null")
        return " or ".join(choices)
    if "enum" in entry or "const" in entry:
        return ", ".join(map(_value, entry.get("enum") or [entry["const"]]))
    kind = entry.get("type", "object")
    kind = kind[0] if isinstance(kind, list) else kind
    bounds = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}
    limits = " and ".join(f"{sign} {entry[key]:,}" for key, sign in bounds.items() if key in entry)
    return f"{TYPES.get(kind, 'list')} {limits}".rstrip()


def _default(entry: dict[str, Any], required: bool) -> str:
    value = entry.get("default")
    if required or value is None or value in ("", []) or isinstance(value, dict):
        return "required" * required
    return _value(value)


def _value(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


@functools.cache
def _commands() -> dict[str, Any]:
    return typer.main.get_command(make_app()).commands


def command_table(name: str) -> str:
    command = _commands()[name]
    rows = [(f"`{word}`", meaning) for word, meaning in map(describe, command.params)]
    line = " ".join(["shardmill", name, *usage(command.params)])
    return f"{command.help}\n\n    {line}\n\n{_table(('Argument', 'Meaning'), rows)}"


def python_sections(paths: str) -> str:
    """Functions and classes by their import paths, from their signatures and docstrings."""
    found = {path: pkgutil.resolve_name(path) for path in paths.split()}
    return "\n\n".join(
        _class(each) if inspect.isclass(each) else _function(path, each) for path, each in found.items()
    )


def _function(name: str, function: Any) -> str:
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    text, *sections = re.split(r"\n\n(Args|Raises):\n", inspect.getdoc(function))
    parts = [f"### `{name}`", f"    {name}{inspect.Signature(parameters)}", text]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n {4}(?=\w)", body))
        rows = [(f"`{key}`", meaning) for key, meaning in entries]
        parts.append(_table(("Argument" if title == "Args" else "Raises", "Meaning"), rows))
    return "\n\n".join(parts)


def _class(kind: type) -> str:
    """What has no docstring is internal."""
    members = {name: each for name, each in inspect.getmembers(kind) if name[0] != "_" and each.__doc__}
    values = {name: each.__doc__ for name, each in members.items() if isinstance(each, property)}
    for base in kind.__mro__[:-1]:
        values |= _attributes(base) if base.__module__.startswith("shardmill") else {}
    rows = [(f"`{name}`", " ".join(text.split())) for name, text in sorted(values.items())]
    methods = [
        _function(f"{kind.__name__}.{name}", each)
        for name, each in members.items()
        if inspect.isfunction(each)
    ]
    table = [_table(("Attribute", "Meaning"), rows)] if rows else []
    return "\n\n".join([f"### `{kind.__name__}`", inspect.getdoc(kind).split("\n\n")[0], *table, *methods])


def _attributes(kind: type) -> dict[str, str]:
    """Those whose annotated assignment is followed by a docstring."""
    found = {}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        body = node.body if isinstance(node, ast.ClassDef | ast.FunctionDef) else []
        for first, second in itertools.pairwise(body):
            if isinstance(first, ast.AnnAssign) and isinstance(getattr(second, "value", None), ast.Constant):
                found[ast.unparse(first.target).removeprefix("self.")] = second.value.value
    return {name: text for name, text in found.items() if name[0] != "_" and isinstance(text, str)}


def reasons_tables() -> str:
    return "\n\n".join(f"## {stage}\n\n{_meanings('Reason', reasons)}" for stage, reasons in STAGES.items())


def names_table() -> str:
    """The names by which a conversation's parts are found."""
    names = {f"The column for `{part}`": COLUMNS[part] for part in PARTS}
    names |= {f"The speaker `{role}`": each for role, each in SPEAKERS.items()} | {"Loss flags": LOSS_FLAGS}
    return _table(("What", "Names"), [(what, ", ".join(map(_value, each))) for what, each in names.items()])


def limits_table() -> str:
    rows = []
    for what, constant, unit in LIMITS:
        limit = pkgutil.resolve_name(f"shardmill.{constant}")
        size = f"{limit >> 20} MiB" if limit < 10**9 else f"{limit // 10**9} GB"
        rows.append((what, size if unit == "bytes" else f"{limit:,} {unit}"))
    return _table(("What", "At most"), rows)


@functools.cache
def _definitions() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return definitions(EVERY_ASSET, workspace=folder)


def dagster_table() -> str:
    found = _definitions()
    assets = {spec.key.path[0]: spec.description for spec in found.resolve_all_asset_specs()}
    assets |= {
        key: f"{what}. Observing it makes its lanes stale if it changed." for key, what in INPUTS.items()
    }
    rows = [(name, "asset", text) for name, text in sorted(assets.items())]
    for kind in ("job", "schedule", "sensor"):
        rows += [(each.name, kind, each.description) for each in getattr(found, f"{kind}s")]

    def bracketed(text: str) -> str:
        names = r"(out/)?\w*(NAME|SOURCE|ENTRY|LANE|SET)\w*"
        plain = text.replace("\\", "").replace(EVERY_ASSET["publish"]["url"], "the destination")
        return re.sub(
            names, lambda name: f"`{re.sub('[A-Z]+', lambda m: f'<{m[0].lower()}>', name[0])}`", plain
        )

    return _table(("Name", "Kind", "Meaning"), [tuple(map(bracketed, row)) for row in rows])


def resource_table() -> str:
    return _keys(_definitions().resources["shardmill"].resource_cls.model_json_schema())


def _meanings(title: str, meanings: dict[str, str]) -> str:
    return _table((title, "Meaning"), [(f"`{name}`", text) for name, text in meanings.items()])


def _table(header: tuple[str, ...], rows: list[Any]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


KINDS = {
    "keys": keys_table,
    "command": command_table,
    "python": python_sections,
    "reasons": reasons_tables,
    "checks": lambda: _meanings("Check", DESCRIPTIONS),
    "names": names_table,
    "limits": limits_table,
    "dagster": dagster_table,
    "resource": resource_table,
}

if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, "utf-8")
