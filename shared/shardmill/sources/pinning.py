"""Orders a source's files by the lock: known files keep their place, and new data joins the end."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from shardmill.base.errors import ShardmillError
from shardmill.base.lock import Lock, PinnedFile, PinnedPiece
from shardmill.base.notes import Notes
from shardmill.base.store import Store
from shardmill.migrate.generators import with_pinned_key
from shardmill.recipe.source import Reading, SourceSpec
from shardmill.sources.computed import GeneratedFile, generated_file
from shardmill.sources.files import InputFile
from shardmill.sources.formats import format_named, is_cheap_to_cut
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.formats.detection import format_by_name
from shardmill.sources.passages import CONTINUOUS, is_continuous
from shardmill.sources.pieces import by_bytes, clipped, cut_file, detected_in, read_piece


@dataclass
class Extent:
    """An entry of the lock, with the file that it is read from and the pieces that this build took."""

    source: str
    file: InputFile
    reading: Reading
    pin: PinnedFile
    taken: dict[int, PinnedPiece] = field(default_factory=dict)

    def own(self, spans: list[PieceRange]) -> list[PieceRange]:
        """This entry's share of its file's spans."""
        detected = detected_in(spans)
        # What the recipe says needs no pin, but checks must know continuous text, and messages what is numbered.
        is_needed = detected.keys() & {"start", "numbered"} or CONTINUOUS in detected.values()
        detected = detected if is_needed else {}
        if by_bytes(spans):
            spans = clipped(spans, self.pin.start, self.pin.size)
        elif self.pin.start:
            spans = []
        unit = format_named(spans[0].format).unit if spans else "byte"
        if (self.pin.unit, self.pin.piece_count, self.pin.detected) != (unit, len(spans), detected):
            self.pin = self.pin.but(unit=unit, piece_count=len(spans), detected=detected)
        return spans

    @property
    def continuous(self) -> bool:
        """Whether its documents are the passages of one text. It is known once `own` has been called."""
        return is_continuous(self.pin)

    def locked_digest(self, number: int) -> str | None:
        at = bisect.bisect_left(self.pin.pieces, number, key=lambda piece: piece.number)
        return next((piece.digest for piece in self.pin.pieces[at : at + 1] if piece.number == number), None)

    def pinned(self) -> PinnedFile:
        if not self.taken:  # whether a look-ahead cut the file must not show in the lock
            return self.pin.but(unit="byte", piece_count=0, pieces=(), detected={})
        pieces = tuple(sorted(self.taken.values()))
        return self.pin if pieces == self.pin.pieces else self.pin.but(pieces=pieces)


RENAMES_TRIED = 8  # vanished files of a new file's name or size
History = list[PinnedFile]  # one file's entries, in order


class Pinner:
    def __init__(self, lock: Lock, store: Store, locked: bool, specs: Mapping[str, SourceSpec]) -> None:
        self._lock, self._store, self._locked, self._specs = lock, store, locked, specs
        self._ids, self._batch = itertools.count(lock.next_id), lock.next_batch

    def pin(self, listings: dict[str, list[InputFile]]) -> dict[str, list[Extent]]:
        """`listings` has the files of some or all of the recipe's sources."""
        histories: dict[str, dict[str, History]] = defaultdict(dict)
        for source, pins in self._lock.sources.items():
            for pin in pins if self._locked else self._lock.pins_of(source):
                history = histories[source].setdefault(pin.name, [])
                # A file that is listed twice is read twice only to give the same release again.
                if self._locked or pin.start == (history[-1].size if history else 0):
                    history.append(pin)
        if self._locked:
            listings = {name: _as_locked(name, files, histories[name]) for name, files in listings.items()}
        else:
            self._follow_renames(listings, histories)
        return {source: self._extents(source, files, histories[source]) for source, files in listings.items()}

    def _follow_renames(
        self, listings: dict[str, list[InputFile]], histories: dict[str, dict[str, History]]
    ) -> None:
        """Gives a new or rewritten file the entries of one that had its content and is no longer in its place."""
        new: list[tuple[str, InputFile]] = []
        left = {
            (source, name): history
            for source, known in histories.items()
            if listings.get(source) or source not in self._specs
            for name, history in known.items()
        }
        for source, files in listings.items():
            for file in files:
                own = left.get((source, file.name))
                if own and (file.size == own[-1].size or self._continues(source, file, own)):
                    del left[source, file.name]
                else:
                    new.append((source, file))
        alike: dict[str | int, list[tuple[str, str]]] = defaultdict(list)  # by name, and by size
        for place, history in left.items():
            alike[place[1]].append(place)
            alike[history[-1].size].append(place)
        moved = {}
        # Of equal files, the one that kept its name comes first.
        for source, file in sorted(new, key=lambda each: each[1].name not in alike):
            places = (p for p in itertools.chain(alike[file.name], alike[file.size]) if p in left)
            for place in itertools.islice(places, RENAMES_TRIED):
                if self._continues(source, file, left[place]):
                    moved[source, file.name] = [_renamed(pin, file) for pin in left.pop(place)]
                    del histories[place[0]][place[1]]
                    break
        for (source, name), history in moved.items():
            histories[source][name] = history

    def _continues(self, source: str, file: InputFile, history: History) -> bool:
        """Whether the file is the pinned one, with or without more lines. A wrong yes is only an edit."""
        file, reading, pin = _as_pinned(file, history), self._specs[source].reading, history[-1]
        if file.size != pin.size:
            return self._grew(file, reading, pin)
        return file.upstream[1] == pin.version and (
            not pin.pieces or self._has_last_piece(file, reading, pin)
        )

    def _extents(self, source: str, files: list[InputFile], histories: dict[str, History]) -> list[Extent]:
        reading = self._specs[source].reading
        files = [_as_pinned(file, histories.get(file.name, []), self._locked) for file in files]
        if 2 * sum(_was_read_by_line(history[0]) for history in histories.values()) > len(histories):
            # More files do not turn lists of texts into articles.
            files = [replace(file, among="many") if file.among == "articles" else file for file in files]
        extents = [
            Extent(source, file, reading, pin)
            for file in files
            for pin in self._entries(file, reading, histories.get(file.name, []))
        ]
        return sorted(extents, key=lambda extent: extent.pin.id)

    def _entries(self, file: InputFile, reading: Reading, earlier: list[PinnedFile]) -> Iterator[PinnedFile]:
        revision, version = file.upstream
        if not earlier:
            yield self._new(file, 0)
        elif self._locked or (file.size, version) == (earlier[-1].size, earlier[-1].version):
            yield from earlier
        elif self._grew(file, reading, earlier[-1]):
            yield from earlier
            yield self._new(file, earlier[-1].size).but(first_name=earlier[0].first_name)
        else:
            yield earlier[0].but(size=file.size, revision=revision, version=version)

    def _new(self, file: InputFile, start: int) -> PinnedFile:
        revision, version = file.upstream
        return PinnedFile(
            id=next(self._ids), name=file.name, batch=self._batch, start=start, size=file.size,
            revision=revision, version=version,
        )  # fmt: skip

    def _grew(self, file: InputFile, reading: Reading, pin: PinnedFile) -> bool:
        """Whether lines were appended: the file is longer, and the last piece taken from it is unchanged."""
        if file.size <= pin.size or pin.unit != "byte":
            return False
        if not pin.pieces:  # a capped lane has not reached the file
            return is_cheap_to_cut(file.name) and by_bytes(cut_file(file, reading, self._store))
        return by_bytes(cut_file(file, reading, self._store)) and self._has_last_piece(file, reading, pin)

    def _has_last_piece(self, file: InputFile, reading: Reading, pin: PinnedFile) -> bool:
        spans, last = cut_file(file, reading, self._store), pin.pieces[-1]
        spans = clipped(spans, pin.start, pin.size) if by_bytes(spans) else spans
        # A published lock leaves out the digest of a piece that holds a secret.
        return last.number < len(spans) and (
            not last.digest or read_piece(file, spans[last.number], self._store).digest == last.digest
        )


def _renamed(pin: PinnedFile, file: InputFile) -> PinnedFile:
    if pin.name == file.name:
        return pin
    # The pinned commit has no file of the new name.
    first = "" if pin.seed_name == file.name else pin.seed_name
    return pin.but(name=file.name, first_name=first, revision=file.upstream[0])


def _as_pinned(file: InputFile, history: History, locked: bool = False) -> InputFile:
    if not history:
        return file
    if isinstance(file, GeneratedFile):
        return generated_file(with_pinned_key(file.function, file.seed, history[0]), file.size, file.seed)
    if detected := next((pin.detected for pin in history if "start" in pin.detected), None):
        file = replace(file, detected=tuple(detected.items()))
    elif locked and _was_read_by_line(history[0]):
        file = replace(file, detected=(("separator", "line"),))
    return replace(file, used=None) if history[0].all_columns else file


def _was_read_by_line(pin: PinnedFile) -> bool:
    """A text file that has no separator pinned was."""
    by_line = pin.detected.get("separator", "line") == "line" and pin.unit != "row"
    return by_line and bool(pin.pieces) and format_by_name(pin.name) == "text"


_READ_AS = {
    CONTINUOUS: "as continuous text",
    "file": "as one document",
    "blank_line": "as documents between blank lines",
    "doc_tags": "as documents in <doc> tags",
    "title": "as articles that start at their titles",
}


def report_separators(extents: Mapping[str, list[Extent]], notes: Notes) -> None:
    """Says how text files were found to be divided, unless that is by line."""
    for source, own in extents.items():
        pins = (extent.pin for extent in own if extent.taken and "start" in extent.pin.detected)
        counts = Counter({pin.name: pin.detected["separator"] for pin in pins}.values())
        ways = [
            f"{count:,} file{'s' * (count > 1)} {_READ_AS.get(way, f'as documents that end at `{way}`')}"
            for way, count in counts.most_common()
            if way != "line"
        ]
        if ways:
            text = f"Source `{source}` reads {' and '.join(ways)}. Set `separator` to change that."
            notes.add(source, "separator", text)


def _as_locked(source: str, files: list[InputFile], history: dict[str, History]) -> list[InputFile]:
    present = {file.name: file for file in files}
    for name, pins in history.items():
        if name not in present:
            raise locked_mismatch(source, f"{name} is missing")
        if present[name].size < pins[-1].size:
            raise locked_mismatch(source, f"{name} has changed")
    return [present[name] for name in history]


def locked_mismatch(source: str, what: str) -> ShardmillError:
    return ShardmillError(
        f"Source `{source}`: {what} since the lock was written. Restore it, or build without --locked."
    )
