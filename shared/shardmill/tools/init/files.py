"""Which files make each source of a first recipe, and whether they are code."""

import glob
import os
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.source import SourceSpec
from shardmill.sources.files import InputFile
from shardmill.sources.formats.decoding import head_of
from shardmill.sources.formats.detection import (
    format_by_name,
    is_code,
    is_page,
    is_page_asset,
    is_prose,
    is_xml,
    is_yaml,
)
from shardmill.sources.listing import list_path
from shardmill.sources.splits import split_of

# More files of one type in one folder than this are a corpus, whatever their names.
SEPARATE_FILES = 8


def sources_from(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Each argument is a source, but numbered files (`part-1`, `part-2`) are one between them."""
    arguments = list(
        dict.fromkeys(a if "://" in a else os.path.normpath(os.path.expanduser(a)) for a in arguments)
    )
    alike: dict[object, list[str]] = {}
    for argument in arguments:
        if "://" not in argument and not os.path.exists(argument) and not glob.glob(argument, recursive=True):
            raise ShardmillError(f"No file matches `{argument}`.")
        path = Path(argument)
        alike.setdefault((path.parent, path.suffix) if os.path.isfile(argument) else argument, []).append(
            argument
        )
    sources: dict[str, list[str]] = {}
    for members in alike.values():
        for pattern, paths in _by_pattern(members).items():
            # A pattern lets later files join, but it must not take in any that were left out.
            if len(paths) > 1 and sorted(glob.glob(pattern)) == sorted(paths):
                paths = [pattern]
            sources[unused(_name_of(pattern if len(paths) > 1 else paths[0]), sources)] = paths
    return sources


def _by_pattern(members: list[str]) -> dict[str, list[str]]:
    patterns: dict[str, list[str]] = {}
    for member in members:
        folder, name = os.path.split(member)
        stem, dot, suffixes = glob.escape(name).partition(".")
        patterns.setdefault(os.path.join(folder, re.sub(r"\d+", "*", stem) + dot + suffixes), []).append(
            member
        )
    if len(patterns) > SEPARATE_FILES:
        return {os.path.join(os.path.dirname(members[0]), "*" + Path(members[0]).suffix): members}
    return patterns


def _name_of(path: str) -> str:
    """From the last part of the path that has a letter or digit outside its suffixes."""
    parts = PurePosixPath(path.partition("?")[0] if "://" in path else os.path.abspath(path)).parts
    stems = (as_name(re.sub(r"-\*-of-\*", "", part.partition(".")[0])) for part in reversed(parts[-2:]))
    return next(filter(None, stems), "data")


def as_name(text: str) -> str:
    """What is left of `text` that may name files and assets. It may be empty."""
    letters = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[a-z0-9]+", letters.lower()))[:48].rstrip("_")


def unused(name: str, taken: Collection[str]) -> str:
    return next(n for n in [name, *(f"{name}_{at + 2}" for at in range(len(taken)))] if n not in taken)


def without_other_splits(arguments: Sequence[str], guesses: list[str]) -> list[str]:
    """A shell turns `data/*` into every split's name."""
    splits = {argument: split_of(Path(argument).name) for argument in arguments}
    others = [argument for argument, split in splits.items() if split not in (None, "train")]
    if not others or "train" not in splits.values():
        return list(arguments)
    names = listed([Path(other).name for other in others], 3)
    guesses.append(
        f"The recipe leaves out {names}, named like a test or validation split. `held_out` can use them."
    )
    return [argument for argument in arguments if argument not in others]


def validation_arguments(arguments: Sequence[str]) -> list[str]:
    """Those that `without_other_splits` leaves out as a validation split."""
    kept = without_other_splits(arguments, [])
    return [each for each in arguments if each not in kept and split_of(Path(each).name) == "validation"]


def with_files_settled(name: str, spec: SourceSpec, store: Store, guesses: list[str]) -> SourceSpec:
    """With `format` if the files are code. How prose and plain text are divided is left to the build."""
    if spec.format:
        return spec
    files, every = _listed(spec, store), _listed(spec.but(format="document"), store)
    own = [file for file in every if not is_page_asset(file.name)]
    if 2 * sum(is_page(file.name) for file in own) > sum(is_code(file.name) for file in own):
        return spec
    documents = [file for file in every if is_code(file.name) or is_prose(file.name)]
    known = [file for file in files if format_by_name(file.name) and not is_page(file.name)]
    code = [file for file in documents if is_code(file.name)]
    # By size too, since a script may lie beside data, and a settings file among code.
    if len(documents) <= len(known) or sum(f.size for f in documents) <= sum(f.size for f in known):
        return spec
    is_prose_alone = not known and 2 * len(code) < len(documents)
    if is_prose_alone or 2 * sum(is_xml(file.name) for file in code) > len(documents):
        return spec
    if code and ".jl" in code[0].name and head_of(code[0], spec.reading).text.startswith(b'{"'):
        return spec  # Scrapy's JSON Lines, and not Julia
    if len(documents) == 1 and is_yaml(documents[0].name):  # records, more likely than code
        return spec
    if notebooks := sum(file.name.endswith(".ipynb") for file in documents):
        if 2 * notebooks > len(documents):
            raise ShardmillError(
                f"`{name}` has notebooks, whose JSON and images would be trained. Convert them with "
                "`jupyter nbconvert --to markdown`, or give `--format document` to train on them as they are."
            )
        spec = spec.but(ignore=(*spec.ignore, "*.ipynb"))
        guesses.append(f"`{name}` leaves out its notebooks, whose JSON and images would be trained.")
    kinds = ("csv", "tsv") if 2 * len(code) > len(documents) else ("csv", "tsv", "json", "jsonl")
    if tables := sorted({f"*.{kind}" for file in known if (kind := format_by_name(file.name)) in kinds}):
        spec = spec.but(ignore=(*spec.ignore, *tables))
        guesses.append(
            f"`{name}` leaves out the files of records among its documents. Give each as a source of its own."
        )
    guesses.append(f"`{name}` is read as a document a file. Give --format if that is wrong.")
    return spec.but(format="document")


def _listed(spec: SourceSpec, store: Store) -> list[InputFile]:
    return [file for path in spec.path for file in list_path(path, spec, store).files]
