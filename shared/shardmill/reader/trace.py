"""Leads from a step to the records that it reads, and from a record to its steps."""

import bisect
import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import MISSHAPEN, whole_number
from shardmill.reader.contents import SetContents, groups
from shardmill.reader.files import ReleaseFiles
from shardmill.reader.phases import DRAWS, Cursor
from shardmill.reader.schedule import Drawn, Schedule
from shardmill.shard_formats.release import LOCK_FILE
from shardmill.shard_formats.spans import SPAN

SCANNED_SPANS = 1 << 20
MOST_EPOCHS = 1000


class TracedDocument(TypedDict):
    """The part of a document that one window holds."""

    step: int
    rank: int
    row: int  # in the rank's batch
    column: int  # of its first token in the window
    lane: str
    source: str
    file: str
    line: int | None  # or the row of a table. None if the build never read the lines before it
    where: str  # the file and line, in words
    tokens: int
    trained_tokens: int
    whole: bool
    text: str | None  # None where the tokenizer's library is not installed


class Origins:
    """The lock's account of where the spans' `file`, `piece` and `row` are."""

    def __init__(self, contents: SetContents) -> None:
        self.files = contents.locked_files()
        self._entries = defaultdict(list)  # a file has one more for each time that it grew
        for source, file in sorted(self.files.values(), key=lambda each: each[1]["start"]):
            self._entries[source, file["name"]].append(file)
        self._pieces: dict[int, dict[int, tuple[int | None, int, int]]] = {}

    def pieces(self, file_id: int) -> dict[int, tuple[int | None, int, int]]:
        """For each piece that was read: the lines before it if they are known, its start and its rows."""
        if file_id not in self._pieces:
            source, file = self.files[file_id]
            earlier = [each for each in self._entries[source, file["name"]] if each["start"] < file["start"]]
            known = all(len(each["pieces"]) == (each["piece_count"] or 1) for each in earlier)
            before, found = sum(piece[2] for each in earlier for piece in each["pieces"]), {}
            for place, (number, start, rows, *_) in enumerate(sorted(file["pieces"])):
                line = start if file["unit"] != "byte" else before if known and place == number else None
                found[number], before = (line, start, rows), before + rows
            self._pieces[file_id] = found
        return self._pieces[file_id]

    def of(self, file_id: int, piece: int, row: int) -> dict[str, Any]:
        (source, file), (before, start, _) = self.files[file_id], self.pieces(file_id)[piece]
        line, unit = None if before is None else before + row, "row" if file["unit"] == "row" else "line"
        unit = file.get("detected", {}).get("numbered", unit)
        where = f"{unit} {row} after byte {start}" if line is None else f"{unit} {line}"
        return {"source": source, "file": file["name"], "line": line, "where": f"{file['name']}, {where}"}

    def find(self, name: str, line: int) -> list[tuple[int, int, int]]:
        """The file, piece and row of that line. Sources may each have a file of the name."""
        pieces = [(file, *each) for file in self._named(name) for each in self.pieces(file).items()]
        found = [
            (file, piece, line - before)
            for file, piece, (before, _, rows) in pieces
            if before is not None and before < line <= before + rows
        ]
        if not found:
            raise ShardmillError(
                f"The release knows no line {line:,} of {name}: the file is shorter, or the build read only parts "
                "of it."
            )
        return found

    def _named(self, name: str) -> list[int]:
        """The lock's names lack their source's path, so the longest that ends `name` counts, with `source/` or not."""
        names = {file["name"] for _, file in self.files.values()}
        labels = names | {f"{source}/{file['name']}" for source, file in self.files.values()}
        ends = sorted((each for each in labels if f"/{name}".endswith(f"/{each}")), key=len)
        matches = ends[-1:] or sorted(each for each in names if each.endswith(f"/{name}"))
        if len(matches) != 1:
            some = ", ".join((matches or sorted(names))[:5]) + ", ..." * (len(matches or names) > 5)
            problem = "several files" if matches else "no file"
            raise ShardmillError(f"The release has {problem} named {name}. It has {some}.")
        chosen = [key for key in self._entries if matches[0] in (key[1], "/".join(key))]
        # A folder may bear one source's name while another source reads the same file.
        copies = [key for key in self._entries for own in chosen if self._alike(key, own)]
        return [file["id"] for key in dict.fromkeys(chosen + copies) for file in self._entries[key]]

    def _alike(self, *keys: tuple[str, str]) -> bool:
        """Whether the files have one name, and the same pieces were read of them."""
        if keys[0][1] != keys[1][1]:
            return False
        a, b = (sorted(piece for file in self._entries[key] for piece in file["pieces"]) for key in keys)
        return a == b


def decoder(files: ReleaseFiles) -> Callable[[list[int]], str | None]:
    """Spells out control tokens. `shardmill.tokenizing` needs packages that a training machine may lack."""
    name = "tokenizer/tokenizer." + ("json" if files.noted("tokenizer/tokenizer.json") else "model")
    try:
        if name.endswith("json"):
            import tokenizers

            loaded: Any = tokenizers.Tokenizer.from_str(str(files.read(files.whole(name)), "utf-8"))
            loaded = loaded.compile() if hasattr(loaded, "compile") else loaded  # from version 1.0
            return lambda ids: loaded.decode(ids, skip_special_tokens=False)
        import sentencepiece

        model = sentencepiece.SentencePieceProcessor(model_proto=bytes(files.read(files.whole(name))))
    except ImportError:
        return lambda ids: None
    except ShardmillError:
        raise
    except Exception:  # the libraries raise no narrower one
        raise files.damaged(name, "cannot be loaded") from None

    def decode(ids: list[int]) -> str:
        parts, start = [], 0
        for at in (at for at, token in enumerate(ids) if model.is_control(token) or model.is_unknown(token)):
            parts += [model.decode(ids[start:at]) or "", model.id_to_piece(ids[at])]
            start = at + 1
        return "".join([*parts, model.decode(ids[start:]) or ""])

    return decode


def _place(document: TracedDocument) -> tuple[int, ...]:
    return document["step"], document["rank"], document["row"], document["column"]


class StepTracer:
    def __init__(self, contents: SetContents, schedule: Schedule, shift: bool, end: int) -> None:
        """`end` is the draw at which the batches end."""
        if not contents.files.noted(LOCK_FILE):
            raise ShardmillError(
                f"Tracing needs the release's shardmill.json and {LOCK_FILE}, which {contents.files.root} lacks."
            )
        self._contents, self._schedule, self._shift = contents, schedule, shift
        self._ends = [phase.draw for phase in schedule.phases[1:]] + [end]
        with self._refusing_damage():
            self._origins = Origins(contents)

    def documents(self, step: int, rank: int | None) -> list[TracedDocument]:
        phases, step = self._schedule.phases, whole_number("step", step, 0, DRAWS)
        number = [number for number in self._schedule.stage() if phases[number].step <= step][-1]
        whole_number("step", step, 0, DRAWS // phases[number].global_size - 1)
        if rank is not None:
            whole_number("rank", rank, 0, phases[number].world_size - 1)
        if not self._traceable(number):
            raise ShardmillError(
                "That step read shards that a later build has rewritten, so only the release of its time can trace "
                "it. If `shardmill log` still lists that release, open it by its `revision`. A removal deletes the "
                "releases that held the record, and their steps can then no longer be traced."
            )
        drawn = self._schedule.drawn(number, step, 1, self._ends[number])
        found = self._read(number, drawn, np.full(len(drawn.ranks), rank is None) | (drawn.ranks == rank))
        return sorted((each for each, _ in found), key=_place)

    def steps(self, file: str, line: int, now: int, until: int | None) -> list[TracedDocument]:
        schedule, found = self._schedule, []
        with self._refusing_damage():
            records = self._origins.find(os.fspath(file), whole_number("line", line, 1))
        spans = list(self._spans_of(records))
        limit = DRAWS if until is None else whole_number("until", until, 0)
        for number in filter(self._traceable, schedule.stage()):
            phase, last = schedule.phases[number], number == len(schedule.phases) - 1
            end = min(limit, DRAWS if last else schedule.phases[number + 1].step)
            reach = now + 1 if end == DRAWS else max(end, phase.step)
            taken, steps = phase.taken(min(phase.draws_before(reach), self._ends[number])), set()
            for lane, cursor in schedule.cursors[number].items():
                epochs = max(cursor.epochs(taken[lane]), int(end == DRAWS and not cursor.left))
                steps |= {schedule.step_of(number, lane, draw) for draw in self._draws(cursor, spans, epochs)}
            for step in (step for step in steps if phase.step <= step < end):
                drawn = schedule.drawn(number, step, 1, self._ends[number])
                near = np.zeros(len(drawn.slots), bool)
                for start, stop in spans:
                    near |= (drawn.slots < stop) & (drawn.slots + drawn.lengths > start)
                found += [each for each, key in self._read(number, drawn, near) if key in records]
        return sorted(found, key=_place)

    def _traceable(self, number: int) -> bool:
        """Whether the release still has the windows of a phase."""
        cursors = self._schedule.cursors[number]
        whole = len(cursors) == len(self._schedule.phases[number].shares)
        return whole and all(cursor.pool.still_has(cursor.extent) for cursor in cursors.values())

    def _spans_of(self, records: list[tuple[int, int, int]]) -> Iterator[tuple[int, int]]:
        """The start and stop of each span of these records, in the set's line."""
        shards, offset = self._contents.shards, 0
        for shard, column in zip(shards, self._contents.entries(shards, "documents", SPAN), strict=True):
            for first in range(0, len(column), SCANNED_SPANS):
                spans = column[first : first + SCANNED_SPANS]
                for start, length, _, _, *record in spans[
                    np.isin(spans["row"], [r[2] for r in records])
                ].tolist():
                    if tuple(record) in records:
                        yield offset + start - shard.start, offset + start - shard.start + length
            offset += shard.slots

    @staticmethod
    def _draws(cursor: Cursor, spans: list[tuple[int, int]], epochs: int) -> Iterator[int]:
        for start, stop in spans:
            if (own := cursor.pool.in_line(start)) is not None:
                if epochs > MOST_EPOCHS:
                    raise ShardmillError(
                        f"That is {epochs:,} epochs of the record's lane, and at most {MOST_EPOCHS:,} are "
                        "searched. Give a lower `until`."
                    )
                yield from cursor.draws(own, own + stop - start, epochs)

    def _read(
        self, number: int, drawn: Drawn, chosen: np.ndarray
    ) -> list[tuple[TracedDocument, tuple[int, ...]]]:
        """Each document of the chosen windows of one step, with its file, piece and row."""
        rows = np.empty_like(drawn.ranks)
        for _, own in groups(drawn.ranks):
            rows[own] = np.arange(len(own))
        drawn, rows, found = drawn.only(chosen), rows[chosen], list[Any]()
        hidden, loaded = self._schedule.hidden(number, drawn), dict(self._contents.loaded)
        self._contents.fetch_ahead(drawn.slots)
        with self._refusing_damage():
            for at, (start, length) in enumerate(
                zip(drawn.slots.tolist(), drawn.lengths.tolist(), strict=True)
            ):
                place = {"step": int(drawn.steps[at]), "rank": int(drawn.ranks[at]), "row": int(rows[at])}
                found += self._in_window(place, start, start + length, hidden.get(at, np.zeros(length, bool)))
        self._contents.loaded = loaded
        return found

    def _in_window(
        self, place: dict[str, int], start: int, stop: int, hidden: np.ndarray
    ) -> Iterator[tuple[Any, tuple[int, ...]]]:
        contents, spans, shown = self._contents, {}, ~hidden[: stop - start]
        for block in contents.blocks(start, stop):
            least, most = (bisect.bisect_right(block.starts, at - block.offset) for at in (start, stop - 1))
            for begin, length, lane, *more in block.spans[max(0, least - 1) : most].tolist():
                spans[block.offset + begin] = length, block.shard.lanes[lane], *more
        ids = contents.column("ids", start, stop)
        trained = shown & (True if block.mask is None else contents.column("mask", start, stop) != 0)
        trained[: int(self._shift)] = False
        for begin, (length, lane, flags, *record) in spans.items():
            a, b = max(0, begin - start), min(stop, begin + length) - start
            if a < b and shown[a:b].any():
                column, own = a, np.arange(a, b)
                if contents.separate_documents:  # what is hidden was taken out of the row
                    column, own = int(shown[:a].sum()), own[shown[a:b]]
                    trained[own[np.diff(own, prepend=-2) > 1]] = False
                facts = {
                    "tokens": len(own),
                    "trained_tokens": int(trained[own].sum()),
                    "whole": len(own) == length and not flags,
                    "text": self._decode(ids[own].tolist()),
                }
                yield (
                    place | {"column": column, "lane": lane, **self._origins.of(*record)} | facts,
                    tuple(record),
                )

    @cached_property
    def _decode(self) -> Callable[[list[int]], str | None]:
        return decoder(self._contents.files)

    @contextlib.contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except MISSHAPEN:
            raise self._contents.files.damaged(LOCK_FILE, "does not fit the set's files") from None
