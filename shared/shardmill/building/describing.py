"""What a release holds beside its shards: its index, and copies of some inputs."""

from collections.abc import Mapping
from pathlib import PurePosixPath

from shardmill.base.errors import ShardmillError
from shardmill.lanes.held_out import HeldOutMatcher
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.lane import Lane
from shardmill.lanes.piece import encoder_for
from shardmill.lanes.removing import without_removed
from shardmill.layouts import layout_of
from shardmill.layouts.base import Placed, Planning
from shardmill.recipe.model import Recipe
from shardmill.release.index import (
    TOKENIZER_FOLDER,
    HeldOutRecord,
    Index,
    LaneRecord,
    SetRecord,
    SourceRecord,
    TokenizerRecord,
)
from shardmill.sources.listing import describe_source
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.files import release_files


def tokenizer_record(inputs: Inputs) -> TokenizerRecord:
    files, declared = inputs.tokenizer, inputs.recipe.tokenizer.vocab_size
    tokenizer = load_tokenizer(files)
    if declared and declared < tokenizer.vocab_size:
        raise ShardmillError(
            f"`tokenizer.vocab_size` is {declared}, but the highest id is {tokenizer.vocab_size - 1}."
        )
    return TokenizerRecord(
        name=files.name,
        revision=files.revision,
        sha256=files.sha256,
        vocab_size=declared or tokenizer.vocab_size,
        special=dict(sorted(tokenizer.special.items())),
    )


def set_record(name: str, planning: Planning, lanes: Mapping[str, Lane], placed: Placed) -> SetRecord:
    """It still lacks its shards. `lanes` has each link's target under the link's name."""
    records = {}
    for lane_name, weight in planning.weights.items():
        lane = lanes[lane_name]
        records[lane_name] = LaneRecord(
            kind=lane.kind,
            sources=tuple(lane.jobs),
            weight=placed.weights.get(lane_name, weight),
            repeat=1 if weight else lane.spec.repeat,
            link=planning.recipe.lanes[lane_name].link,
            withheld=lane.spec.withhold,
            dedup=lane.spec.dedup != "none",
            continuous=tuple(sorted({part.file for part in lane.parts if part.continuous})),
            mask_rules=getattr(encoder_for(next(iter(lane.jobs.values()))), "rules", None),
            account=lane.close(),
            funnel=lane.funnel(),
        )
    return SetRecord(
        name=name, spec=planning.recipe.sets[name], lanes=records, shards=(), details=placed.details
    )


def make_index(inputs: Inputs, matchers: Mapping[str, HeldOutMatcher], sets: dict[str, SetRecord]) -> Index:
    recipe = inputs.recipe
    return Index(
        name=recipe.name,
        description=recipe.description,
        sample=recipe.sample,
        scale=recipe.scale,
        seed=recipe.seed,
        license=recipe.publish.license,
        language=recipe.publish.language,
        tags=recipe.publish.tags,
        tokenizer=tokenizer_record(inputs),
        sources={name: _source(inputs, name) for name, extents in inputs.extents.items() if extents},
        held_out={name: _held_out(recipe, matcher) for name, matcher in matchers.items()},
        sets={
            name: each.but(details=each.details | layout_of(each).details(each))
            for name, each in sets.items()
        },
        notes=inputs.notes.all(),
    )


def copied_files(inputs: Inputs, matchers: Mapping[str, HeldOutMatcher]) -> dict[str, bytes]:
    """The tokenizer, the held-out hashes, and the sources that have `copy_to`."""
    files = {f"{TOKENIZER_FOLDER}/{name}": data for name, data in release_files(inputs.tokenizer).items()}
    files |= {_ngrams_file(name): inputs.store.blob(matcher.blob) for name, matcher in matchers.items()}
    for name, extents in inputs.extents.items():
        found = list({extent.file.name: extent.file for extent in extents}.values())
        if (path := inputs.recipe.sources[name].copy_to) and found:
            if len(found) > 1 or inputs.recipe.sources[name].generator or path in files:
                raise ShardmillError(
                    f"`sources.{name}.copy_to` needs a source of one file, and a path of its own."
                )
            with found[0].open() as stream:
                files[path] = without_removed(stream.read(extents[-1].pin.size), name, found[0], inputs)
    return files


def _ngrams_file(name: str) -> str:
    return f"held_out/{name}.sieve"


def _held_out(recipe: Recipe, matcher: HeldOutMatcher) -> HeldOutRecord:
    spec = recipe.held_out[matcher.name]
    return HeldOutRecord(
        origin=describe_source(spec),
        words=spec.words,
        action=spec.action,
        lanes=tuple(lane for lane in recipe.lanes if matcher.name in recipe.held_out_of(lane)),
        texts=matcher.texts,
        file=_ngrams_file(matcher.name),
    )


def _source(inputs: Inputs, name: str) -> SourceRecord:
    spec, pins = inputs.recipe.sources[name], [extent.pin for extent in inputs.extents[name]]
    formats = {spec.format or PurePosixPath(pin.name).suffix.lower().lstrip(".") or pin.name for pin in pins}
    return SourceRecord(
        origin=describe_source(spec),
        config=spec.config,
        split=spec.split,
        revisions=tuple(dict.fromkeys(pin.revision for pin in pins if pin.revision)),
        files=len({pin.name for pin in pins}),
        formats=tuple(sorted(formats)),
        license=spec.license,
        notice=spec.notice,
        copy_to=spec.copy_to,
    )
