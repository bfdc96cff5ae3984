"""Writes a release's sets in other tools' formats.

A new format is a module with a `Writer`, and a line in `FORMATS`.
"""

import contextlib
import os
import pkgutil
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.layouts.shards import Unreadable
from shardmill.reader import refuse_url
from shardmill.recipe.publish import is_url
from shardmill.release.index import INDEX_FILE, TOKENIZER_FOLDER, Located, SetRecord, locate_release
from shardmill.release.manifest import release_digest
from shardmill.release.recipe import ResolvedRecipe
from shardmill.tools.export.privacy import (
    exported_lanes,
    public_digest,
    public_notes,
    refuse_removed,
    withheld_notes,
)
from shardmill.tools.export.streams import MIXED, Mixing, SetStreams
from shardmill.tools.export.summary import EXPORT_FILE, Export, Exported, LaneShare
from shardmill.tools.export.target import staging
from shardmill.tools.export.writer import Sequences, Stream, Writer

FORMATS = {
    "megatron": "shardmill.tools.export.megatron:MegatronWriter",
    "parquet": "shardmill.tools.export.parquet:ParquetWriter",
    "llmc": "shardmill.tools.export.llmc:LlmcWriter",
    "nanogpt": "shardmill.tools.export.nanogpt:NanoGptWriter",
    "nanotron": "shardmill.tools.export.nanotron:NanotronWriter",
}


def export_release(
    folder: Path | str,
    target: Path | str,
    to: str,
    include_withheld: bool = False,
    *,
    mix: bool | None = None,
    seed: int | None = None,
    tokens: int | None = None,
    train_on_prompts: bool = False,
    split_at_eos: bool = False,
    tokenizer_name: str | None = None,
    progress: Progress | None = None,
) -> Export:
    """`folder` and `target` may be URLs. Unless `mix` says, a set is mixed where its trainer needs that."""
    if to == "jsonl":
        raise ShardmillError(
            "`--to jsonl` reads the sources again, so give it the recipe, and not a release."
        )
    if to not in FORMATS:
        raise ShardmillError(f"There is no export format {to!r}. Choose one of: {', '.join(FORMATS)}, jsonl.")
    kind: type[Writer] = pkgutil.resolve_name(FORMATS[to])
    if kind.mixed or (seed, tokens) != (None, None):
        if mix is False:
            cause = f"`--to {to}`" if kind.mixed else "`--seed` or `--tokens`"
            raise ShardmillError(f"{cause} needs one mixed stream, so it cannot go with `--no-mix`.")
        mix = True
    local, progress = None if is_url(str(folder)) else located(folder), progress or Progress()
    with (
        staging(target, local.root if local else None, progress) as staged,
        contextlib.nullcontext(local) if local else _fetched(str(folder), staged, progress) as release,
        naming_damage(),
    ):
        refuse_removed(release.root)
        tokenizer, notes = release.index.tokenizer, list[str]()
        if kind.loads_tokenizer:
            shutil.copytree(release.root / TOKENIZER_FOLDER, staged / TOKENIZER_FOLDER)
            tokenizer = tokenizer.but(name=tokenizer_name or _loadable_name(release, target))
        kind.check(tokenizer)
        lanes = exported_lanes(release, include_withheld, progress)
        sources = [SetStreams(release, name, own, tokenizer) for name, own in lanes.items() if own]
        for source in sources:
            _check_chats(source, kind, train_on_prompts, split_at_eos)
        streams, seed_used = list[Exported](), None
        for source in sources:
            mixing = None
            if _needs_mixing(source, kind) if mix is None else mix:
                mixing = Mixing(seed_used := seed or 0, tokens)
            own = []
            for stream, documents in source.mixed(mixing, staged) if mixing else source.stored():
                what = "" if stream.name == MIXED else f"lane `{stream.name}` of "
                progress.stage(f"Exporting the {stream.split} split of {what}set `{stream.set}`")
                weight = None if mixing else source.weight(stream.name)
                own.append(_write(stream, documents, staged, kind, source.record, weight))
            streams += own
            notes += [*_notes(source.record, own, kind), *kind.notes(tokenizer, own)]
        kind.describe(staged, streams)
        export = Export(
            to=to,
            name=release.index.name,
            release=public_digest(release) if local else release_digest(release.root),
            tokenizer=release.index.tokenizer,
            streams=tuple(streams),
            warnings=tuple(dict.fromkeys([*public_notes(release, {**lanes}), *notes])),
            seed=seed_used,
        )
        (staged / EXPORT_FILE).write_bytes(export.to_json())
    return export


def located(folder: Path | str) -> Located:
    if not (os.path.isdir(folder) and (release := locate_release(Path(folder)))):
        refuse_url(folder)
        raise ShardmillError(f"{folder} is not a release or a set's folder: no {INDEX_FILE} describes it.")
    return release


@contextlib.contextmanager
def _fetched(url: str, scratch: Path, progress: Progress) -> Iterator[Located]:
    """A checked copy of a published release, on the disk that the export goes to."""
    from shardmill.tools.fetch import fetch

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        yield located(fetch(url, Path(folder, "release"), progress=progress).folder)


@contextlib.contextmanager
def naming_damage() -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise ShardmillError(
            f"{error.file} {error.cause}. The release is damaged, or a build replaced it. Run `shardmill verify`."
        ) from None


def _loadable_name(release: Located, target: Path | str) -> str:
    """What `AutoTokenizer.from_pretrained` takes: a Hub repo that is used as it is, or else the export's copy."""
    folder, recipe = release.root / TOKENIZER_FOLDER, ResolvedRecipe.in_release(release.root)
    is_changed = recipe and any(recipe.keys["tokenizer"].get(key) for key in ("file", "eos", "revision"))
    if release.index.tokenizer.revision and (folder / "tokenizer.json").is_file() and not is_changed:
        return release.index.tokenizer.name
    if is_url(str(target)):
        raise ShardmillError(
            "The trainer loads the tokenizer by a name in the export, and this one is not on the Hub as it is. "
            f"Pass `--tokenizer-name` with the path that the export's `{TOKENIZER_FOLDER}` folder will have on "
            "the training machines."
        )
    return os.path.join(os.path.realpath(target), TOKENIZER_FOLDER)


def _check_chats(source: SetStreams, kind: type[Writer], train_on_prompts: bool, split_at_eos: bool) -> None:
    faults = []
    if not (kind.reads_masks or train_on_prompts) and (lanes := source.lanes_with_prompts()):
        faults.append(
            f"It reads no loss mask, so it would train on the prompts of {_named(lanes)} as well as the replies. "
            "`--train-on-prompts` accepts that."
        )
    if kind.splits_at_eos and not split_at_eos and (lane := source.lane_with_eos_between_turns()):
        faults.append(
            f"It can take each EOS for the end of a document, and `{lane}` has one after each turn, so a reply "
            "would not see its prompt. Turn its document masking off and pass `--split-at-eos`."
        )
    if faults:
        raise ShardmillError(
            f"This format's trainer does not suit the conversations of `{source.record.name}`. {' '.join(faults)} "
            "`--to parquet` keeps conversations as they are."
        )


def _needs_mixing(source: SetStreams, kind: type[Writer]) -> bool:
    """A trainer that joins sequences would go from a part of one document straight into another."""
    return source.has_scattered_parts if kind.joins_sequences else source.has_weights


def _write(
    stream: Stream,
    documents: Iterable[Sequences],
    folder: Path,
    kind: type[Writer],
    record: SetRecord,
    weight: float | None,
) -> Exported:
    count, tokens, trained, by_lane = 0, 0, 0, Counter[str]()

    def counted() -> Iterator[Sequences]:
        for each in documents:
            sums = np.bincount(each.lanes, each.lengths, len(each.names)).astype(int).tolist()
            by_lane.update(dict(zip(each.names, sums, strict=True)))
            yield each

    writer = kind(folder / stream.set, stream)
    with writer.open_files:
        for sequences in writer.adapt(counted()):
            writer.add(sequences)
            count += len(sequences.lengths) - sequences.continues
            tokens += len(sequences.ids)
            trained += len(sequences.ids) if sequences.mask is None else int(np.count_nonzero(sequences.mask))
        files = tuple(path.relative_to(folder).as_posix() for path in writer.finish())
    has = record.totals(stream.split)
    return Exported(
        set=stream.set,
        split=stream.split,
        name=stream.name,
        weight=weight,
        sequences=count,
        tokens=tokens,
        trained_tokens=trained,
        files=files,
        lanes={
            lane: LaneShare(tokens=n, epochs=round(n / has[lane].tokens, 6)) for lane, n in (+by_lane).items()
        },
    )


def _notes(record: SetRecord, streams: list[Exported], kind: type[Writer]) -> Iterator[str]:
    lanes = {lane: share for each in streams if each.split == "train" for lane, share in each.lanes.items()}
    yield from withheld_notes({record.name: record}, ((record.name, lane) for lane in lanes))
    if kind.mixed and all(each.split == "train" for each in streams):
        yield (
            f"`{record.name}` has no validation split. Give the trainer another validation file, or build with "
            f"`sets.{record.name}.val_{record.spec.validation_unit}`."
        )
    if part := [f"`{lane}` ({share.epochs:.0%})" for lane, share in lanes.items() if share.epochs < 0.99]:
        yield f"The mixture of `{record.name}` takes only part of {listed(part, 5)}. Raise `--tokens` for more."
    most = max(1, getattr(record.spec, "max_epochs", 1))
    for lane, share in lanes.items():
        if share.epochs > most * record.lanes[lane].repeat:
            yield f"`{lane}` of `{record.name}` is repeated {share.epochs:,.2f} times. Lower `--tokens` for fewer."


def _named(lanes: list[str]) -> str:
    return listed([f"`{lane}`" for lane in lanes], 5)
