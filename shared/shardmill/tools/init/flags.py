"""Which source each of `init`'s flags is for. One command names files of several shapes and encodings."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import yaml
from pydantic import ValidationError

from shardmill.base.errors import ShardmillError
from shardmill.lanes.columns import FirstRecords
from shardmill.lanes.records import ABSENT, value_at
from shardmill.recipe.lane import Condition, Tokenizing
from shardmill.recipe.load import explain
from shardmill.recipe.source import Columns, Reading, SourceSpec
from shardmill.sources.files import InputFile
from shardmill.sources.formats.decoding import BOM, head_of, text_blocks
from shardmill.tools.init.fields import Choice

SET_KEYS = (*Reading.model_fields, "config", "split", "revision")
FILES_READ, BYTES_READ = 100, 4 << 20  # to see whether a source is UTF-8
_FLAGS = {
    "encoding": "--encoding NAME",
    "field": "--field COLUMN",
    "ignore": "--ignore NAME",
    "columns": "--field PART=COLUMN",
    "columns.role": "--field role=KEY",
}


def source_spec(
    name: str, names: Collection[str], keys: dict[str, Any], arguments: Sequence[str]
) -> SourceSpec:
    """With each `--set KEY=VALUE`, and each `--set SOURCE.KEY=VALUE` that names this source."""
    keys = dict(keys)
    for argument in arguments:
        target, _, value = argument.partition("=")
        source, _, key = target.rpartition(".")
        if key not in SET_KEYS or not value or (source and source not in names):
            raise ShardmillError(
                f"--set takes KEY=VALUE or SOURCE.KEY=VALUE. The sources are {', '.join(names)}, and the keys are "
                f"{', '.join(SET_KEYS)}."
            )
        if source in ("", name):
            is_text = key in ("separator", "revision") or not re.fullmatch(r"true|false|0|[1-9][0-9]*", value)
            keys[key] = (
                value.split(",") if key == "column_names" else value if is_text else yaml.safe_load(value)
            )
    try:
        return SourceSpec(**keys)
    except ValidationError as error:
        raise ShardmillError(f"Source `{name}`: {explain(error, {})}") from None


def with_flags(error: ShardmillError, source: str) -> ShardmillError:
    """An error names keys of the source, but there is no recipe yet to write them in."""
    flags: dict[str, str] = {}
    for key, value in re.findall(r"`([a-z_.]+)(?:: ([^`]+))?`", str(error)):
        if key in _FLAGS or key in SET_KEYS:
            flags.setdefault(
                key, _FLAGS.get(key) or "--set " + shlex.quote(f"{source}.{key}={value or 'VALUE'}")
            )
    advice = f"\nWith `init`, give a key as a flag: {', '.join(flags.values())}"
    return ShardmillError(f"{error}{advice}") if flags else error


def known_encoding(name: str | None) -> str | None:
    try:
        return Reading(encoding=name).encoding
    except ValidationError as error:
        raise ShardmillError(f"--encoding: {explain(error, {})}") from None


def takes_encoding(files: Sequence[InputFile], is_only: bool) -> bool:
    """`--encoding` is for files that are not UTF-8. It would garble the others, and nothing would show it."""
    found = {_is_utf8(file): file.name for file in files[:FILES_READ]}
    if True in found and False in found:
        raise ShardmillError(
            f"{found[True]} is UTF-8 and {found[False]} is not, but they are in one source, which has one encoding. "
            "Save both as UTF-8, or put them in separate folders."
        )
    return False in found or (is_only and True not in found)


def _is_utf8(file: InputFile) -> bool | None:
    """None where the encoding makes no difference: with a byte-order mark, in ASCII and in a binary format."""
    head, data = head_of(file, Reading()), next(text_blocks(file, Reading(), BYTES_READ), b"")
    if head.raw.startswith(BOM) or head.encoding != "utf-8" or data.isascii() or b"\0" in data:
        return None
    text = data.decode(errors="ignore")
    return len(text) - len(text.encode("ascii", "ignore")) >= len(data) - len(text.encode())


def conditions_for(
    arguments: Sequence[str], firsts: Mapping[str, FirstRecords]
) -> dict[str, dict[str, Condition]]:
    """By source, from each `--where COLUMN=CONDITION`, whose condition is written as in a recipe."""
    conditions: dict[str, dict[str, Condition]] = {source: {} for source in firsts}
    for argument in arguments:
        column, sign, condition = argument.partition("=")
        try:
            where = Tokenizing(where={column: yaml.safe_load(condition)}).where
        except (ValueError, yaml.YAMLError):
            sign = ""
        if not (column and sign):
            raise ShardmillError(
                "--where takes a column and its condition, as in `label=1` or `'score={min: 3}'`."
            )
        # If no source starts with the column, reading them shows whether it is rare or mistyped.
        for source in [source for source, first in firsts.items() if _has(first, column)] or firsts:
            conditions[source] |= where
    return conditions


def choices_for(arguments: Sequence[str], firsts: Mapping[str, FirstRecords]) -> dict[str, Choice | None]:
    """By source, from each `--field`: a column, or a key of `columns` as in `prompt=ticket` and `roles.client=user`."""
    given = {argument: _part_and_name(argument) for argument in arguments}
    pair = {"prompt", "response"} & {part for part, _ in given.values()}
    choices, unused = {}, dict(given)
    for source, first in firsts.items():
        own = {flag: each for flag, each in given.items() if len(firsts) == 1 or _fits(first, *each)}
        unused = {flag: each for flag, each in unused.items() if flag not in own}
        parts = {part for part, _ in own.values()}
        # Half of a pair is another file's column of the same name.
        is_half = pair & parts and pair - parts and "messages" not in parts
        choices[source] = _choice([each for each in own.values() if not (is_half and each[0] in pair)])
    if unused:
        raise ShardmillError(f"No file has the column that `--field {next(iter(unused))}` names.")
    return choices


def _part_and_name(argument: str) -> tuple[str, str]:
    part, _, name = argument.partition("=")
    is_part = part.startswith("roles.") or part in Columns.model_fields.keys() - {"roles"}
    return (part, name) if name and is_part else ("field", argument)


def _fits(first: FirstRecords, part: str, name: str) -> bool:
    if part == "first_choice":
        return any(re.search("choice|option|ending", column, re.IGNORECASE) for column in first.names)
    if part in ("role", "content") or part.startswith("roles."):  # within turns, which a table holds as text
        word = re.escape(part.removeprefix("roles.") if "." in part else name)
        turns = [cell for cells in first.cells.values() for cell in cells if str(cell).startswith("[")]
        return bool(re.search(rf"""['"]{word}['"]|: {word}[,}}]""", str(turns), re.IGNORECASE))
    return _has(first, name) or (part == "field" and "messages" in first.names and _fits(first, "role", name))


def _has(first: FirstRecords, column: str) -> bool:
    return any(value_at(record, column, ABSENT) is not ABSENT for record in first.records)


def _choice(given: list[tuple[str, str]]) -> Choice | None:
    mapped: dict[str, Any] = {}
    for part, name in given:
        if part.startswith("roles."):
            mapped.setdefault("roles", {})[part.removeprefix("roles.")] = name
        elif part == "context":
            mapped.setdefault(part, []).append(name)
        elif mapped.setdefault(part, name) != name:
            raise ShardmillError(
                f"--field names both `{mapped[part]}` and `{name}` for one file. Give one column, or say what each "
                "is: --field prompt=A --field response=B."
            )
    if "first_choice" in mapped:
        if mapped["first_choice"] not in ("0", "1"):
            raise ShardmillError("`first_choice` is 0 or 1.")
        mapped["first_choice"] = int(mapped["first_choice"])
    return Choice(mapped.pop("field", None), Columns.model_validate(mapped)) if given else None
