"""Writes a first recipe, after trying it as far as the pieces that were surveyed allow."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from shardmill.base.disk import locked, scratch_name
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock
from shardmill.base.notes import Note, Notes
from shardmill.base.progress import Progress
from shardmill.base.store import Store
from shardmill.building.context import Settings
from shardmill.building.planner import ReleasePlanner
from shardmill.lanes.detection import first_records
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.questions import Unanswered
from shardmill.lanes.text_column import quoted
from shardmill.layouts import LAYOUTS
from shardmill.layouts.suggesting import Keys
from shardmill.recipe.formats import FormatName
from shardmill.recipe.load import explain, load_recipe, own_recipes, packaged_folders
from shardmill.recipe.model import Recipe
from shardmill.recipe.schema import SCHEMA_FILE
from shardmill.recipe.tokenizer import TokenizerSpec, Training
from shardmill.sources.listing import list_source, splits_of
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.files import USUAL_EOS, find_tokenizer
from shardmill.tokenizing.tokenizer import Tokenizer
from shardmill.tokenizing.training import untrained
from shardmill.tools.init.crawls import crawl_in
from shardmill.tools.init.draft import Draft, candidates
from shardmill.tools.init.files import (
    as_name,
    sources_from,
    unused,
    validation_arguments,
    with_files_settled,
    without_other_splits,
)
from shardmill.tools.init.flags import (
    choices_for,
    conditions_for,
    known_encoding,
    source_spec,
    takes_encoding,
    with_flags,
)
from shardmill.tools.init.survey import Survey, survey_source, with_validation
from shardmill.tools.plan import make_plan

# A build assumes an EOS only where it is beyond doubt. A draft may guess, since the user is told.
GUESSED_EOS = (*USUAL_EOS, "[SEP]")
TRAINED_SIZE = 32_000


@dataclass(frozen=True)
class Started:
    path: Path
    draft: Draft
    layout: str
    notes: tuple[Note, ...]  # as a build would give them, for as much as was read


def start(
    arguments: Sequence[str],
    tokenizer: str,
    name: str | None,
    layout: str | None,
    output: Path | None,
    format: FormatName | None = None,
    fields: Sequence[str] = (),
    ignore: Sequence[str] = (),
    where: Sequence[str] = (),
    max_broken: float | None = None,
    encoding: str | None = None,
    source_keys: Sequence[str] = (),
) -> Started:
    guesses: list[str] = []
    sources, settings = sources_from(without_other_splits(arguments, guesses)), Settings(workers=1)
    common: dict[str, Any] = {"format": format, "ignore": tuple(ignore)}
    common |= {} if max_broken is None else {"max_broken": max_broken}
    specs = {
        source: source_spec(source, sources, common | {"path": tuple(paths)}, source_keys)
        for source, paths in sources.items()
    }
    encoding = known_encoding(encoding)
    held = validation_arguments(arguments)
    name = _name(name, output, list(sources))
    path = output or Path("recipes", f"{name}.yaml")
    if os.path.lexists(path) or (output is None and name in own_recipes(Path())):
        raise ShardmillError(f"{path} exists, and is left as it is. Give another --name or --output.")
    if (settings.workspace.folder / "out" / name).exists():
        raise ShardmillError(f"out/{name} exists, and a build would replace it. Give another --name.")
    try:
        with locked(settings.workspace.store_lock, shared=True):
            store, notes = settings.workspace.store, Notes()
            size = _size_to_train(tokenizer)
            loaded, eos = (_untrained(size, store), None) if size else _tokenizer(tokenizer)
            surveys, crawls, listed, firsts = {}, {}, {}, {}
            for source, given in specs.items():
                with _advising_flags(source):
                    spec = with_files_settled(source, given, store, guesses)
                    files = list_source(source, spec, Recipe.model_construct(), store, None, notes)  # type: ignore[call-arg]
                    if encoding and not spec.encoding and takes_encoding(files, len(specs) == 1):
                        spec = spec.but(encoding=encoding)
                        guesses.append(f"`{source}` is read as {encoding}.")
                    listed[source], firsts[source] = (spec, files), first_records(files, spec.reading, store)
            choices, conditions = choices_for(fields, firsts), conditions_for(where, firsts)
            masks = not layout or LAYOUTS[layout].has_masks
            for source, (spec, files) in listed.items():
                if lacking := {column for own in conditions.values() for column in own} - {
                    *conditions[source]
                }:
                    guesses.append(
                        f"`{source}` has no {quoted(sorted(lacking))}, so that --where is not for it."
                    )
                with _advising_flags(source):
                    found = survey_source(
                        source, spec, files, choices[source], conditions[source], loaded, store, masks
                    )
                own = [path for path in held if _is_beside(path, sources[source][0], len(sources) == 1)]
                held = [path for path in held if path not in own]
                surveys[source] = _with_own_validation(found, own, store)
                if crawl := crawl_in(files, spec.reading, store):
                    crawls[source] = crawl
            local = os.path.expanduser(tokenizer)
            paths = {
                source: [seen_from(path.parent, each) for each in own] for source, own in sources.items()
            }
            named = seen_from(path.parent, local) if os.path.exists(local) else tokenizer
            validation_paths = {
                source: [seen_from(path.parent, each) for each in found.validation.path]
                for source, found in surveys.items()
                if found.validation
            }
            draft = Draft(name, size or named, eos, paths, validation_paths, surveys, guesses, crawls)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft, keys = _first_that_builds(draft, layout, path, settings, notes)
        with path.open("x", encoding="utf-8") as file:
            file.write(draft.text(keys))
        with contextlib.suppress(FileExistsError), path.with_name(SCHEMA_FILE.name).open("xb") as schema:
            schema.write(SCHEMA_FILE.read_bytes())
    except OSError as error:
        raise ShardmillError(
            f"{Path(error.filename or path).name} cannot be written: {error.strerror}."
        ) from None
    return Started(path, draft, str(keys["layout"][0]), notes.all())


@contextlib.contextmanager
def _advising_flags(source: str) -> Iterator[None]:
    try:
        yield
    except Unanswered as error:
        raise with_flags(error.question.for_init(source), source) from None
    except ShardmillError as error:
        raise with_flags(error, source) from None


def _is_beside(held: str, training: str, is_only: bool) -> bool:
    return is_only or os.path.dirname(os.path.normpath(held)) == os.path.dirname(training)


def _with_own_validation(found: Survey, paths: list[str], store: Store) -> Survey:
    """From `paths`, or else from the files or the rows of the source that say that they are for validation."""
    if not (paths or found.account.dropped["other_split"] or "validation" in splits_of(found.spec, store)):
        return found
    spec = found.spec.but(split="validation", path=tuple(paths) or found.spec.path)
    try:
        files = list_source(found.name, spec, Recipe.model_construct(), store, None, Notes())  # type: ignore[call-arg]
    except ShardmillError:  # the rows are in files that are named for training
        return found
    return with_validation(found, spec, files, store)


def _name(given: str | None, output: Path | None, sources: list[str]) -> str:
    built_in = packaged_folders()
    if given is None:
        hints = [
            output.stem if output else "",
            sources[0] if len(sources) == 1 else Path.cwd().name,
            sources[0],
        ]
        return unused(next(filter(None, map(as_name, hints))), built_in)
    if given in built_in:
        raise ShardmillError(f"`{given}` is a built-in recipe. Give another --name.")
    if as_name(given) != given.lower():
        hint = f", such as `{as_name(given)}`" if as_name(given) else ""
        raise ShardmillError(
            f"--name names files and assets, so use up to 48 letters, digits and underscores{hint}."
        )
    return given


def _size_to_train(named: str) -> int | None:
    """`train` is never a folder of the data, which often has that name. `./train` is a tokenizer's."""
    if named.partition(":")[0] != "train":
        return None
    if not re.fullmatch(r"train(:[0-9]{3,7})?", named):
        raise ShardmillError("--tokenizer takes the size of the vocabulary to train as in `train:32000`.")
    return int(named.partition(":")[2] or TRAINED_SIZE)


def _untrained(size: int, store: Store) -> Tokenizer:
    try:
        spec = TokenizerSpec(train=Training(vocab_size=size))
    except ValidationError as error:
        raise ShardmillError(f"--tokenizer: {explain(error, {})}") from None
    return load_tokenizer(untrained(spec, store.root / "untrained", full_size=True))


def _tokenizer(named: str) -> tuple[Tokenizer, str | None]:
    """With a guess at its EOS, if its files name none."""
    spec = TokenizerSpec(path=named)
    if named.endswith((".json", ".model")) and not os.path.exists(os.path.expanduser(named)):
        raise ShardmillError(f"The tokenizer `{named}` does not exist.")
    tokenizer = load_tokenizer(find_tokenizer(spec))
    eos = next((token for token in GUESSED_EOS if tokenizer.token_id(token) is not None), None)
    if "eos" in tokenizer.special or eos is None:
        return tokenizer, None
    return load_tokenizer(find_tokenizer(spec.but(eos=eos), tokenizer.files.revision)), eos


def _first_that_builds(
    first: Draft, layout: str | None, path: Path, settings: Settings, notes: Notes
) -> tuple[Draft, Keys]:
    """Small data is where a set can fail to fill, and its pieces are stored, so it is planned in full."""
    scratch, errors = scratch_name(path), []
    try:
        drafts = [replace(first, steps=steps) for steps in range(first.steps * bool(first.crawls), -1, -1)]
        for draft, keys in itertools.product(drafts, candidates(first.surveys, layout)):
            scratch.write_text(draft.text(keys), encoding="utf-8")
            try:
                recipe = load_recipe(scratch)
                if all(each.whole for each in draft.surveys.values()):
                    inputs = Inputs.find(recipe, settings.workspace.store, Lock(), False, recipe.used_lanes)
                    with contextlib.closing(settings.open_workers()) as workers:
                        ReleasePlanner(inputs, workers, Progress()).plan(lambda *_: None)
                    for note in inputs.notes.all():
                        notes.add(note.subject, note.kind, note.text)
                else:
                    make_plan(recipe, settings, Progress())
                    for lane, each in draft.surveys.items():
                        each.account.report(lane, recipe, notes)
                return draft, keys
            except ShardmillError as error:
                errors.append(str(error).removeprefix(f"{scratch.name}: "))
    finally:
        scratch.unlink(missing_ok=True)
    raise ShardmillError(f"No recipe was written, because it would not build. {errors[-1]}")


def seen_from(folder: Path, path: str) -> str:
    """`path` as a recipe in `folder` names it. One that was absolute and outside the project stays so."""
    outside = os.path.isabs(path) and not Path(path).is_relative_to(Path.cwd())
    return path if "://" in path or outside else os.path.relpath(path, folder.resolve())
