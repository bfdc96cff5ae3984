"""The records that a release holds, as JSON Lines. A release has only their places, so the sources are read again."""

import base64
import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson

from shardmill.base.digests import file_sha256
from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.base.store import Store
from shardmill.base.workers import in_order
from shardmill.building.context import Settings, open_context
from shardmill.building.history import why_stale
from shardmill.filters.redaction import redacted
from shardmill.lanes.contents import PieceContents
from shardmill.lanes.inputs import Inputs
from shardmill.lanes.job import Job
from shardmill.lanes.piece import collector_paused, jobs_of
from shardmill.layouts.shards import Unreadable, read_spans
from shardmill.reader.contents import groups
from shardmill.recipe.model import Recipe
from shardmill.release.index import SetRecord
from shardmill.release.manifest import read_manifest
from shardmill.sources.files import InputFile
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.pieces import cut_file, read_piece
from shardmill.tokenizing.chat.shapes.nodes import folded
from shardmill.tools.export import located, naming_damage
from shardmill.tools.export.privacy import exported_lanes, public_digest, withheld_notes
from shardmill.tools.export.summary import EXPORT_FILE, Export, Exported
from shardmill.tools.export.target import staging

SPLITS: tuple[Literal["train", "validation"], ...] = ("train", "validation")
WantedRows = dict[tuple[int, int], dict[str, np.ndarray]]  # by file and piece, and then by split


def export_records(
    recipe: Recipe,
    target: Path | str,
    settings: Settings,
    include_withheld: bool = False,
    progress: Progress | None = None,
) -> Export:
    """Writes `<set>/<split>/<lane>.jsonl`, with each record once, in the order of its source."""
    progress = progress or Progress()
    with open_context(recipe, replace(settings, locked=True), progress) as context, naming_damage():
        if cause := why_stale(recipe, settings.workspace):
            raise ShardmillError(cause)
        release = located(context.release)
        sets = release.index.sets
        lanes = exported_lanes(release, include_withheld, progress)
        with (
            staging(target, release.root, progress) as staged,
            contextlib.closing(settings.open_workers()) as workers,
            _without_locked_flag(),
        ):
            inputs, streams = context.inputs(), list[Exported]()
            for name, lane in ((name, lane) for name, own in lanes.items() for lane in own):
                progress.stage(f"Exporting {name}/{lane}")
                rows = _rows_in_shards(release.root, sets[name], lane)
                pieces = in_order(workers, _lines, _tasks(inputs, recipe.target(lane), rows))
                streams += _write(staged, sets[name], lane, pieces)
            export = Export(
                to="jsonl",
                name=release.index.name,
                release=public_digest(release),
                tokenizer=release.index.tokenizer,
                streams=tuple(streams),
                warnings=tuple(
                    withheld_notes(sets, dict.fromkeys((each.set, each.name) for each in streams))
                ),
            )
            (staged / EXPORT_FILE).write_bytes(export.to_json())
    return export


@contextlib.contextmanager
def _without_locked_flag() -> Iterator[None]:
    """The inputs are read as a locked build reads them, and its advice names a flag that was not given."""
    try:
        yield
    except ShardmillError as error:
        raise ShardmillError(str(error).replace(" without --locked", " again")) from None


def _rows_in_shards(folder: Path, record: SetRecord, lane: str) -> WantedRows:
    """From the shards' own tables: a record that passed every rule may still be in no shard."""
    found: WantedRows = {}
    shards, listed = [shard for shard in record.shards if lane in shard.lanes], read_manifest(folder)
    for name in {shard.files["documents"] for shard in shards}:
        if not (folder / name).is_file() or file_sha256(folder / name) != listed.get(name):
            raise Unreadable(name, "differs from the manifest")
    for shard in shards:
        spans = read_spans(folder, shard)
        spans = spans[spans["lane"] == shard.lanes.index(lane)]
        for place, at in groups(spans["file"].astype(np.int64) << 32 | spans["piece"]):
            rows = spans["row"][at]
            own = found.setdefault(divmod(place, 1 << 32), {})
            own[shard.split] = np.union1d(own.get(shard.split, rows[:0]), rows)
    return found


def _tasks(inputs: Inputs, lane: str, rows: WantedRows) -> Iterator[tuple[Any, ...]]:
    jobs = jobs_of(lane, inputs) if rows else {}
    for source, job in jobs.items():
        extents = inputs.extents[source]
        # Lines that a refresh found appended follow their own file.
        places = {name: at for at, name in enumerate(dict.fromkeys(extent.pin.name for extent in extents))}
        for extent in sorted(extents, key=lambda extent: (places[extent.pin.name], extent.pin.start)):
            wanted = [piece for piece in extent.pin.pieces if (extent.pin.id, piece.number) in rows]
            spans = extent.own(cut_file(extent.file, extent.reading, inputs.store)) if wanted else []
            is_table = wanted and extent.file.used is not None
            whole = (
                cut_file(replace(extent.file, used=None), extent.reading, inputs.store) if is_table else []
            )
            for piece in wanted:
                if piece.number >= len(spans):
                    raise _changed(extent.file)
                own, span = rows.pop((extent.pin.id, piece.number)), spans[piece.number]
                wider = [
                    each
                    for each in whole
                    if each != span and each.start < span.stop and span.start < each.stop
                ]
                yield job, extent.file, span, wider, piece.digest, own, inputs.store
    if rows:
        raise ShardmillError(f"Files that `{lane}` was built from are missing. Restore them, or build again.")


def _changed(file: InputFile) -> ShardmillError:
    return ShardmillError(f"{file.name} has changed since the release was built. Restore it, or build again.")


class _Records:
    """Takes the wanted records as `transform` and `redact` leave them."""

    def __init__(self, rows: set[int]) -> None:
        self._rows = rows
        self.lines: dict[int, bytes] = {}

    def offer(self, row: int, record: Any, unredacted: Any) -> None:
        if row in self._rows:
            key = "text" if isinstance(record, str) else "messages"
            self.lines[row] = _line(record if isinstance(record, dict) else {key: record})


def _lines(
    job: Job,
    file: InputFile,
    span: PieceRange,
    wider: list[PieceRange],
    digest: str,
    rows: dict[str, np.ndarray],
    store: Store,
) -> dict[str, list[bytes]]:
    """One piece's lines, by split. `wider` has its rows with the columns that a build skips, such as embeddings."""
    if (piece := read_piece(file, span, store)).digest != digest:
        raise _changed(file)
    records = _Records(wanted := {row for own in rows.values() for row in own.tolist()})
    with collector_paused():
        contents = PieceContents(job, piece, records)
    contents.keep(wanted)
    if len(contents.entries) < len(wanted):
        raise ShardmillError(
            f"The lane now drops records of {file.name} that the release holds. Build again."
        )
    if job.clean or job.filters.rewrites:
        field = job.field if job.holds == "text" else None
        for (row, *_), text in zip(contents.entries, contents.final(), strict=True):
            record = json.loads(records.lines[row])
            if not (field and _replace_text(record, field, str(text))):
                record["text"] = str(text)
            records.lines[row] = _line(record)
    for each in wider:
        for number, whole in read_piece(file, each, store).records():
            if (row := each.start + number - span.start) in wanted and isinstance(whole, dict):
                record = json.loads(records.lines[row])
                skipped = {key: value for key, value in whole.items() if record.get(key) is True}
                records.lines[row] = _line(record | redacted(skipped, job.redact))
    return {split: [records.lines[row] for row in own.tolist()] for split, own in rows.items()}


def _replace_text(record: Any, field: str, text: str) -> bool:
    """Finds the field as a lane does: in any letter case, and `meta.body` in a nested record."""
    if not isinstance(record, dict):
        return False
    keys = {folded(key): key for key in reversed(record)}
    if (key := field if field in record else keys.get(folded(field))) is not None:
        record[key] = text
        return True
    outer, dot, inner = field.partition(".")
    return bool(dot) and _replace_text(record.get(keys.get(folded(outer))), inner, text)


def _line(record: Any) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
    try:
        return orjson.dumps(record, _as_json, options)
    except TypeError:  # an integer past 64 bits, or a lone surrogate
        return json.dumps(record, default=_as_json).encode() + b"\n"


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _write(
    folder: Path, record: SetRecord, lane: str, pieces: Iterator[dict[str, list[bytes]]]
) -> list[Exported]:
    counts, names = (
        dict.fromkeys(SPLITS, 0),
        {split: f"{record.name}/{split}/{lane}.jsonl" for split in SPLITS},
    )
    for piece in pieces:
        for split in (split for split in SPLITS if split in piece):
            (folder / names[split]).parent.mkdir(parents=True, exist_ok=True)
            with (folder / names[split]).open("ab") as file:
                file.writelines(piece[split])
            counts[split] += len(piece[split])
    return [
        Exported(
            set=record.name,
            split=split,
            name=lane,
            weight=None,
            sequences=count,
            tokens=record.totals(split)[lane].tokens,
            trained_tokens=record.totals(split)[lane].trained_tokens,
            files=(names[split],),
        )
        for split, count in counts.items()
        if count
    ]
