"""One held-out entry of a recipe, ready to be matched against stored pieces.

Matching reads tokens from the store and keeps its answers there, so a new held-out text tokenizes nothing.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.digests import digest, file_sha256
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.filters.ngrams import FORMAT, Alphabet, HeldOutTexts, NgramIndex
from shardmill.filters.redaction import REDACTION_VERSION, redacted
from shardmill.filters.runs import FEWEST_WORDS, LONGEST_INSTRUCTION
from shardmill.lanes.inputs import Inputs, files_digest
from shardmill.lanes.records import ABSENT, value_at
from shardmill.migrate.held_out import former_digest
from shardmill.sources.files import InputFile
from shardmill.sources.formats import format_named
from shardmill.sources.pieces import READING_VERSION, cut_file, read_piece
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.tokenizer import Tokenizer

MAX_CHARACTERS = 200_000_000  # of one entry; making its index takes about 7 bytes of memory for each
BATCH, OVERLAP = 200_000, 2_000  # characters. A longer text is taken in overlapping slices
# Such a string is a stock phrase, as "The United States of America" is, unless it has a full run of words.
_ANSWER_KEY = re.compile(r"answer|choice|option|ending|distractor|label|target|title|^[a-e]$", re.IGNORECASE)


@dataclass(frozen=True)
class HeldOutMatcher:
    name: str
    blob: str  # the n-gram index, in the store
    texts: int
    drops: bool

    def known(self, piece: str, store: Store) -> list[int] | None:
        return store.memo(digest("matches", self.blob, piece))

    def matches(self, piece: str, store: Store) -> list[int]:
        """The indexes of the piece's documents that hold a run."""
        found = self.known(piece, store)
        if found is None:
            documents, index = store.documents(piece), _opened(self.blob, store)
            found = index.matches(documents.ids, documents.bounds[:-1], documents.bounds[1:]).tolist()
            store.put_memo(digest("matches", self.blob, piece), found)
        return found


@functools.lru_cache(maxsize=16)
def _opened(blob: str, store: Store) -> NgramIndex:
    """Mapped if it is a whole file, so that all workers share one copy."""
    whole = (path := store.path("blobs", blob)).is_file() and file_sha256(path).startswith(blob)
    return NgramIndex.from_bytes(np.memmap(path, mode="r").data if whole else store.blob(blob))


def make_matcher(name: str, inputs: Inputs) -> HeldOutMatcher | None:
    """None for an optional entry with no files."""
    spec, files, store = inputs.recipe.held_out[name], inputs.held_out[name], inputs.store
    if not files:
        return None
    options: list[Any] = [spec.words, spec.field, spec.reading.model_dump(), inputs.tokenizer.digest]
    options += [REDACTION_VERSION, kinds] if (kinds := _redactions(inputs)) else []
    key = digest("n-grams", FORMAT, READING_VERSION, files_digest(files), options)
    memo = store.memo(key)
    if memo is None or not store.has("blobs", memo[0]):
        store.put_memo(key, memo := _store_index(name, inputs))
    blob, texts, unmatched = memo
    if inputs.locked and not _is_pinned(name, blob, inputs):
        raise ShardmillError(
            f"Held-out `{name}` differs from the lock's. Restore it, or build without --locked."
        )
    if unmatched and spec.field:  # without it, they are the records' ids and labels
        inputs.notes.add(
            name,
            "too_short",
            f"Held-out `{name}`: {unmatched:,} of {texts + unmatched:,} texts are not searched for. With under "
            f"{min(spec.words, FEWEST_WORDS)} words, or little but digits, they would match unrelated documents.",
        )
    return HeldOutMatcher(name, blob, texts, spec.action == "drop")


def _store_index(name: str, inputs: Inputs) -> list[Any]:
    """The index's key, how many texts it has, and how many it lacks."""
    words, tokenizer = inputs.recipe.held_out[name].words, load_tokenizer(inputs.tokenizer)
    # Loaded first, so that the memory which the texts take can be given back.
    HeldOutTexts([], words).index(alphabet := Alphabet.of(tokenizer.token_bytes())).warm()
    count = len(texts := _texts(name, inputs))
    texts.reverse()
    # Each text is let go as its words are found, and the words as soon as the index is made.
    batches = _batches((texts.pop() for _ in range(count)), tokenizer)
    index = HeldOutTexts(batches, words).index(alphabet)
    if not index.texts:
        raise ShardmillError(
            f"Held-out `{name}` has no text of {min(words, FEWEST_WORDS)} words or more. Check its `field`, or "
            "lower its `words`."
        )
    return [inputs.store.stream_blob(index.chunks()).name, index.texts, count - index.texts]


def _is_pinned(name: str, blob: str, inputs: Inputs) -> bool:
    """A public lock leaves the digest empty."""
    if (pinned := inputs.lock.held_out.get(name)) in ("", blob):
        return True
    files = ([(r.value, r.is_plain) for r in _records(name, file, inputs)] for file in inputs.held_out[name])
    return pinned == former_digest(
        files, inputs.recipe.held_out[name].words, load_tokenizer(inputs.tokenizer)
    )


def matching_text(name: str, inputs: Inputs, ids: np.ndarray) -> tuple[str, str]:
    """The first held-out text that a matching document shares a run with, and where it is.

    The index does not know which text a run came from, so the texts are halved until one is left.
    """
    texts, tokenizer = _texts(name, inputs), load_tokenizer(inputs.tokenizer)
    prepared = HeldOutTexts(_batches(texts, tokenizer), inputs.recipe.held_out[name].words)
    alphabet, low, high = Alphabet.of(tokenizer.token_bytes()), 0, len(texts)
    while high - low > 1:
        middle = (low + high) // 2
        matches = prepared.index(alphabet, low, middle).matches(ids, np.array([0]), np.array([len(ids)]))
        low, high = (low, middle) if len(matches) else (middle, high)
    found = (pair for file in inputs.held_out[name] for pair in _file_texts(name, file, inputs))
    return next(where for where, own in found if texts[low] in own), texts[low]


def _batches(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[str]]:
    """The texts go through the tokenizer and back, as the documents have been."""
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        if (size := size + len(text)) >= BATCH:
            yield tokenizer.round_trip(batch)
            batch, size = [], 0
    yield tokenizer.round_trip(batch)


def _texts(name: str, inputs: Inputs) -> list[str]:
    """Each text once. An instruction that most records have beside their own text is left out."""
    counts, records, characters = Counter[str](), 0, 0
    for file in inputs.held_out[name]:
        for _, texts in _file_texts(name, file, inputs):
            counts.update(dict.fromkeys(texts, 1))
            records, characters = records + 1, characters + sum(map(len, texts))
            if characters > MAX_CHARACTERS:
                raise ShardmillError(
                    f"Held-out `{name}` has over {MAX_CHARACTERS:,} characters. Split it into several entries"
                    + ("." if inputs.recipe.held_out[name].field else ", or set `field`.")
                )
    most = max(2, records // 2)
    if sum(count <= most and text.count(" ") >= FEWEST_WORDS - 1 for text, count in counts.items()) <= most:
        return list(counts)
    return [text for text, count in counts.items() if count <= most or text.count(" ") > LONGEST_INSTRUCTION]


class _Record(NamedTuple):
    where: str
    number: int
    value: Any
    is_plain: bool  # a line or document of a text file


def _redactions(inputs: Inputs) -> list[tuple[str, ...]]:
    return sorted({lane.redact for lane in inputs.recipe.lanes.values() if lane.redact})


def _file_texts(name: str, file: InputFile, inputs: Inputs) -> Iterator[tuple[str, list[str]]]:
    """Where each record is, and its texts: as they are, and as a lane that redacts would have them."""
    redactions = _redactions(inputs)
    for where, texts in _texts_as_written(name, file, inputs):
        others = (new for kinds in redactions for text in texts if (new := redacted(text, kinds)) != text)
        yield where, [*texts, *others]


def _texts_as_written(name: str, file: InputFile, inputs: Inputs) -> Iterator[tuple[str, list[str]]]:
    spec, lines = inputs.recipe.held_out[name], list[_Record]()
    for record in _records(name, file, inputs):
        if record.is_plain and not spec.separator:
            lines.append(record)
            continue
        strings = list(_strings(record.value))
        named = spec.field or all(is_answer for is_answer, _ in strings)
        texts = [text for is_answer, text in strings if named or not is_answer or _has_run(text, spec.words)]
        yield record.where, [part for text in texts for part in _slices(text)]
    if lines:
        yield from _plain_texts(file.name, lines)


def _has_run(text: str, words: int) -> bool:
    return len(text.split()) >= words or len(text.encode(errors="replace")) >= 9 * words


def _plain_texts(name: str, lines: list[_Record]) -> Iterator[tuple[str, list[str]]]:
    """A file may hold an item a line, or wrapped text, whose runs go on over its line ends."""
    numbers = {line.number for line in lines}
    has_blanks = lines[-1].number - lines[0].number >= len(lines)
    open_ended = sum(line.value.rstrip()[-1:].isalnum() and len(line.value) < 200 for line in lines)
    wrapped = has_blanks or 3 * open_ended >= len(lines)
    for line in lines:
        alone = not has_blanks or not numbers & {line.number - 1, line.number + 1}
        if alone and (not wrapped or len(line.value) < 200):
            yield line.where, _slices(line.value)
    if wrapped:
        yield name, _slices("\n".join(line.value for line in lines))


def _slices(text: str) -> list[str]:
    return [text[at : at + BATCH + OVERLAP] for at in range(0, max(1, len(text) - OVERLAP), BATCH)]


def _records(name: str, file: InputFile, inputs: Inputs) -> Iterator[_Record]:
    spec, before = inputs.recipe.held_out[name], 0
    for span in cut_file(file, spec.reading, inputs.store):
        piece, unit = read_piece(file, span, inputs.store), format_named(span.format).unit
        before, unit = (before, "line") if unit == "byte" else (span.start, unit)
        for row, record in piece.records():
            if isinstance(record, Rejected):
                if record.broken:  # skipping it would break the promise
                    raise ShardmillError(
                        f"Held-out `{name}`: {file.name} has a broken record ({record.reason})."
                    )
                continue
            is_plain = isinstance(record, str)
            value = value_at(record, spec.field, ABSENT) if spec.field and not is_plain else record
            if value is ABSENT:
                raise ShardmillError(
                    f"Held-out `{name}`: {file.name} has a record with no `{spec.field}`. "
                    "Give such files an entry of their own, or remove `field`."
                )
            yield _Record(f"{file.name}, {unit} {before + row}", before + row, value, is_plain)
        before += piece.rows


def _strings(value: Any, is_answer: bool = False) -> Iterator[tuple[bool, str]]:
    """Each string, and whether it is under a key for answers."""
    if isinstance(value, str):
        yield is_answer, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(item, is_answer or bool(_ANSWER_KEY.search(str(key))))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, is_answer)
