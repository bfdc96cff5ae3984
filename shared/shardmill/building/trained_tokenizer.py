"""Gives a recipe with `tokenizer.train` its tokenizer: the one that the lock pins, or else a new one."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from shardmill.base.digests import digest, engine_sha256
from shardmill.base.disk import scratch_name, write_whole
from shardmill.base.errors import ShardmillError
from shardmill.base.lock import LOCK_FILE, Lock, PinnedFile, PinnedTraining
from shardmill.base.notes import Notes
from shardmill.base.progress import Progress
from shardmill.base.terminal import size_text
from shardmill.base.workers import Workers
from shardmill.building.kept import History, history_folder
from shardmill.lanes.inputs import OTHER_TOKENIZER, Inputs
from shardmill.lanes.tokenizer_sample import lane_weights, write_sample
from shardmill.recipe.model import Recipe
from shardmill.recipe.tokenizer import TokenizerSpec, Training
from shardmill.release.index import TOKENIZER_FOLDER
from shardmill.tokenizing.files import MODELS
from shardmill.tokenizing.training import saved_in, train, untrained

TRAIN_AGAIN = "change `tokenizer.train.seed`, which trains a new tokenizer and changes every shard's ids"
_RELEASED = f"{TOKENIZER_FOLDER}/{MODELS[0]}"
T = TypeVar("T")


class Context(Protocol):
    """The part of `BuildContext` that is used here."""

    @property
    def release(self) -> Path: ...
    @property
    def work(self) -> Path: ...
    @property
    def progress(self) -> Progress: ...
    def with_workers(self, attempt: Callable[[Workers], T]) -> T: ...


def with_trained_tokenizer(context: Context, inputs: Inputs, may_train: bool) -> Inputs:
    """Where training is due but not allowed, the tokenizer stays an untrained one, and a note says so."""
    spec, pin = inputs.recipe.tokenizer, _pinned(context, inputs)
    assert spec.train
    if inputs.locked and inputs.lock.tokenizer and not pin:
        raise ShardmillError(OTHER_TOKENIZER)
    if not (found := _found(context, pin) if pin else None):
        whole = _for_sampling(inputs)
        # Until a release pins it, a tokenizer serves only the very inputs that it was trained on.
        note = _folder(context) / f"{_inputs_key(whole)}.pin"
        with contextlib.suppress(ShardmillError):
            found = _found(context, PinnedTraining.read(note))
        if not found and not may_train:
            inputs.notes.add("", "untrained_tokenizer", _due(spec.train, pin))
            return replace(inputs, tokenizer=untrained(spec, inputs.store.root / "untrained", full_size=True))
        if not found:
            context.progress.say(_due(spec.train, pin))
            found = context.with_workers(lambda workers: _train(context, whole, workers))
            write_whole(note, [found[0].to_json()])
    files = saved_in(_folder(context), found[1], spec)
    if pin and pin.sha256 != files.sha256:
        raise ShardmillError(
            f"The trained tokenizer that the lock pins (SHA-256 {pin.sha256[:12]}) is missing or altered, and the "
            f"present inputs train another. Put {_RELEASED} back into the release from a published copy or a "
            f"backup, or {TRAIN_AGAIN}."
        )
    if inputs.locked and inputs.lock.tokenizer and inputs.lock.tokenizer.digest != files.digest:
        raise ShardmillError(OTHER_TOKENIZER)
    pin = pin or found[0]
    if pin.vocab_size < spec.train.vocab_size:
        inputs.notes.add(
            "",
            "small_vocabulary",
            f"The tokenizer has {pin.vocab_size:,} tokens, not {spec.train.vocab_size:,}: its "
            f"{size_text(sum(pin.lanes.values()))} of text gave no more. Once there is more text, {TRAIN_AGAIN}.",
        )
    return replace(inputs, tokenizer=files, trained=pin)


def _due(options: Training, lost: PinnedTraining | None) -> str:
    if lost:
        return (
            f"The pinned {_RELEASED} is missing or altered. A build trains it again, and stops unless that gives "
            "the same bytes."
        )
    return (
        f"This build trains a tokenizer of {options.vocab_size:,} tokens on up to "
        f"{size_text(options.sample_bytes)} of text, and tokenizes every lane with it."
    )


def _folder(context: Context) -> Path:
    return context.work / "tokenizers"


def _settings(spec: TokenizerSpec) -> str:
    """Defaults are left out, so that a new option or default trains nothing again."""
    assert spec.train
    return digest(spec.train.model_dump(mode="json", exclude_defaults=True), spec.special_tokens)


def _kept(release: Path) -> list[Path]:
    return [history_folder(release) / each for each in History.of(release).digests]


def _pinned(context: Context, inputs: Inputs) -> PinnedTraining | None:
    """The lock's, or a kept release's: an edit to `train` may have been undone, or the release lost."""

    def locks() -> Iterator[Lock]:
        yield inputs.lock
        for folder in () if inputs.locked else _kept(context.release):
            with contextlib.suppress(ShardmillError):  # a damaged copy
                yield Lock.read(folder / LOCK_FILE)

    pins = (lock.tokenizer.trained for lock in locks() if lock.tokenizer)
    return next((pin for pin in pins if pin and pin.settings == _settings(inputs.recipe.tokenizer)), None)


def _found(context: Context, pin: PinnedTraining) -> tuple[PinnedTraining, bytes] | None:
    releases = [context.release, *_kept(context.release)]
    for path in [_folder(context) / f"{pin.sha256}.json", *(folder / _RELEASED for folder in releases)]:
        with contextlib.suppress(OSError):
            if hashlib.sha256(contents := path.read_bytes()).hexdigest() == pin.sha256:
                return pin, contents
    return None


def _for_sampling(inputs: Inputs) -> Inputs:
    """Every lane, with no source pinned, so that the order in which files came decides nothing."""
    recipe = inputs.recipe
    whole = Inputs.find(recipe, inputs.store, inputs.lock, inputs.locked, recipe.used_lanes)
    return replace(whole, lock=Lock(filter_files=inputs.lock.filter_files), locked=False, notes=Notes())


def _inputs_key(inputs: Inputs) -> str:
    lanes = [[lane, weight, inputs.lane_digest(lane)] for lane, weight in lane_weights(inputs).items()]
    return digest(engine_sha256(), _settings(inputs.recipe.tokenizer), inputs.recipe.used_lanes, lanes)


def _train(context: Context, inputs: Inputs, workers: Workers) -> tuple[PinnedTraining, bytes]:
    spec, path = inputs.recipe.tokenizer, scratch_name(_folder(context) / "sample")
    assert spec.train
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        context.progress.stage("Sampling text for the tokenizer")
        with path.open("wb") as file:
            sample = write_sample(inputs, spec.train, workers, file)
        context.progress.stage("Training the tokenizer")
        contents, size = workers.submit_first(train, path, spec.train, spec.special_tokens).result()
    finally:
        path.unlink(missing_ok=True)
    pin = PinnedTraining(
        settings=_settings(spec),
        sha256=hashlib.sha256(contents).hexdigest(),
        vocab_size=size,
        lanes={lane: sample.lanes.get(lane, 0) for lane in inputs.recipe.used_lanes},
        files=tuple(sorted(set(map(_file_key, sample.files)))),
    )
    return pin, contents


def _file_key(file: PinnedFile) -> str:
    """It stays when the file moves to another source."""
    return digest(file.seed_name.rpartition("/")[2], file.size)[:12]


def refuse_withheld_vocabulary(recipe: Recipe, lock: Lock) -> None:
    """For publishing. A vocabulary spells out words of the text that it was trained on."""
    if not (pin := lock.tokenizer and lock.tokenizer.trained):
        return

    def learned(lane: str) -> set[str]:
        files = (file for source in recipe.sources_of(lane) for file in lock.pins_of(source))
        return set(pin.files).intersection(map(_file_key, files))

    public = {key for lane in recipe.used_lanes if not recipe.withheld(lane) for key in learned(lane)}
    lost_a_lane = any(size and lane not in recipe.lanes for lane, size in pin.lanes.items())
    for lane in filter(recipe.withheld, recipe.lanes):
        may_be_renamed = lost_a_lane and lane not in pin.lanes
        if pin.lanes.get(lane) or learned(lane) - (set() if may_be_renamed else public):
            raise ShardmillError(
                f"Nothing was published. The tokenizer was trained on text that the lane `{lane}` withholds, and "
                f"may spell out its words. To train without that lane, {TRAIN_AGAIN}. To publish this vocabulary "
                f"all the same, copy the release's `{TOKENIZER_FOLDER}` folder beside the recipe, and name it in "
                "`tokenizer.path` in place of `train`. Then build and publish."
            )
