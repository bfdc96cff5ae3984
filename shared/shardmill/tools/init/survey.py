"""What a source holds, from its first pieces. They are tokenized as a build would, which then reuses them."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardmill.base.display import reasons
from shardmill.base.documents import Documents, bounds_of
from shardmill.base.errors import Rejected, ShardmillError
from shardmill.base.store import Store
from shardmill.lanes.account import OpenAccount
from shardmill.lanes.detection import detect, first_records
from shardmill.lanes.entries import control_tags, reader_for
from shardmill.lanes.job import Job
from shardmill.lanes.piece import encoder_for, tokenize_piece
from shardmill.lanes.questions import SourceTotals, one_cause, questions
from shardmill.lanes.records import text_of, value_at
from shardmill.lanes.text_column import USUAL_ROLES
from shardmill.recipe.lane import Condition, Kind, Tokenizing
from shardmill.recipe.source import SourceSpec
from shardmill.sources import passages
from shardmill.sources.files import InputFile
from shardmill.sources.formats import format_named
from shardmill.sources.formats.base import PieceRange
from shardmill.sources.pieces import cut_file, detected_in
from shardmill.sources.turns import conversation_column
from shardmill.tokenizing import load_tokenizer
from shardmill.tokenizing.chat.conversation import Message
from shardmill.tokenizing.chat.shapes import TEXT_FIELDS
from shardmill.tokenizing.chat.shapes.context import context_columns
from shardmill.tokenizing.tokenizer import Tokenizer
from shardmill.tools.init.fields import Choice, choose
from shardmill.tools.inspect.samples import Passage, passages_of

BYTES_READ = 8 << 20
BYTES_PER_TOKEN = 4
FAULTS_SHOWN = 5
PASSAGE_TOKENS = 60
_TURN_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]>|\[/INST\]|<start_of_turn>")
_ADVICE = {
    "unknown_role": "Say who each speaker is, as in: --field roles.amy=user --field roles.bob=assistant",
    "no_reply": "If the reply has a column of its own, name both: --field messages=A --field response=B",
    "has_media": "Only text is tokenized, so conversations with images, sound or files are left out.",
}
_MARKED = ("other_split", "label_false", "marked_bad", "cut_off")


@dataclass
class Survey:
    name: str
    spec: SourceSpec
    files: list[InputFile]
    job: Job
    guesses: list[str]
    account: OpenAccount = field(
        default_factory=OpenAccount
    )  # of the pieces that were read, as are the next three
    broken: int = 0
    faults: list[str] = field(default_factory=list)
    lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    whole: bool = True  # whether every piece was read
    scale: float = 1.0  # the source's size over what was read
    first: tuple[str, str] | None = None  # the first piece with a document, and where that document is
    sample: list[Passage] = field(default_factory=list)
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    widest_exchange: int = 0  # the most tokens that one reply needs, with its prompt
    validation: SourceSpec | None = None
    has_validation: bool = False
    in_passages: bool = False

    @property
    def totals(self) -> SourceTotals:
        return self.account.sources.setdefault(self.name, SourceTotals())

    @property
    def is_estimate(self) -> bool:
        return not self.whole or self.job.tokenizer.is_trained

    @property
    def copies(self) -> int:
        return len(self.hashes) - len(np.unique(self.hashes))

    @property
    def vocab_size(self) -> int:
        return load_tokenizer(self.job.tokenizer).vocab_size

    @property
    def kind(self) -> Kind:
        return self.job.kind

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def documents(self) -> int:
        return round(len(self.lengths) * self.scale)

    @property
    def tokens(self) -> int:
        return round(int(self.lengths.sum()) * self.scale)


def survey_source(
    name: str,
    spec: SourceSpec,
    files: list[InputFile],
    given: Choice | None,
    where: dict[str, Condition],
    tokenizer: Tokenizer,
    store: Store,
    masks: bool,
) -> Survey:
    """`masks` is whether the layout can keep conversations as conversations."""
    first = first_records(files, spec.reading, store)
    if (turns_by := _turns_by(first.records, given)) is not None:
        spec = spec.but(turns_by=turns_by)
        first = first_records(files, spec.reading, store)
    records, choice = first.records, choose(first, given if first.names else None)
    can_chat = masks and bool(tokenizer.files.template)
    options = Tokenizing(kind="chat" if choice.beside_text and can_chat else None, where=where)
    job = Job(tokenizer.files, options, choice.field, choice.columns, None, None, split=spec.split)
    blank = Survey(name, spec, files, job, [f"`{name}` {choice.guess}"] * bool(choice.guess))
    found = _answered(_by_kind(blank, records, tokenizer, store, masks), records, tokenizer, store)
    found.spec = spec.but(field=found.job.field, columns=found.job.columns)
    found.in_passages = any(isinstance(record, passages.Passage) for record in records)
    _refuse_if_unusable(found)
    for question in questions(found.totals, found.spec, found.job.options, found.whole):
        raise question.for_init(name)
    assert found.first
    document = store.documents(found.first[0]).take(np.array([0]))
    found.sample = passages_of(tokenizer, document.ids, document.mask, PASSAGE_TOKENS)
    return found


def _turns_by(records: list[Any], given: Choice | None) -> str | bool | None:
    """The source's `turns_by`, where a build would not find it, or would gather turns that `--field` takes alone."""
    first = records[0] if records else None
    if given and given.field:
        return False if value_at(first, "messages") and value_at(first, given.field) is None else None
    return conversation_column(first)


def _detected(survey: Survey, store: Store, **keys: Any) -> Survey:
    job = replace(survey.job, options=survey.job.options.but(**keys))
    return replace(survey, job=detect(job, survey.files, survey.spec.reading, store))


def _tried(survey: Survey, store: Store, **keys: Any) -> Survey | None:
    """None if the records, the tokenizer or its template cannot do that."""
    try:
        changed = _detected(survey, store, **keys)
        encoder_for(changed.job)
    except ShardmillError:
        return None
    return _measured(changed, store)


def _by_kind(blank: Survey, records: list[Any], tokenizer: Tokenizer, store: Store, masks: bool) -> Survey:
    """As text that has this template's markers, as pairs for a base model, as conversations, or as text."""
    plain = _detected(blank, store)
    can_chat, job = masks and bool(tokenizer.files.template), plain.job
    if can_chat and _mostly_marked(records):
        found = _tried(blank, store, templated=True, kind=None)
        if found and 2 * len(found.lengths) > found.account.records:
            return found
    if job.holds == "chat" and not can_chat:
        is_pair = masks and _are_pairs(job, records, list(_conversations(job, records)))
        if is_pair and (found := _tried(plain, store, template="none")):
            return found
        plain = _detected(plain, store, kind="text")
    if plain.kind == "text" and "eos" not in tokenizer.special:
        plain = _detected(plain, store, eos=False)
    return _measured(plain, store)


def _mostly_marked(records: list[Any]) -> bool:
    def is_marked(record: Any) -> bool:
        cells = record.values() if isinstance(record, dict) else [record]
        return any(isinstance(cell, str) and _TURN_MARKER.search(cell) for cell in cells)

    return 2 * sum(map(is_marked, records)) > len(records)


def _answered(found: Survey, records: list[Any], tokenizer: Tokenizer, store: Store) -> Survey:
    """With the answer to each question that has a usual one."""

    def with_columns(**keys: Any) -> Survey:
        job = replace(found.job, columns=found.job.columns.but(**keys))
        return _measured(_detected(replace(found, job=job), store), store)

    if found.account.dropped["unknown_role"] and (roles := _usual_roles(found.job, records)):
        found = with_columns(roles=roles)
    doubtful = dict.fromkeys(found.totals.doubtful(found.spec.ignore))
    if context := [*context_columns(doubtful), *(key for key in doubtful if key in TEXT_FIELDS)]:
        found = with_columns(context=(*found.job.columns.context, *context))
    if found.totals.unsupported():
        found = _tried(found, store, unsupported="inline") or found
    if found.account.flagged["spells_control_tokens"]:
        turns = (turn for turns in _conversations(found.job, records) for turn in turns)
        if tags := control_tags(turns, tokenizer):
            found = _tried(found, store, allow_tokens=tags) or found
    return found


def _usual_roles(job: Job, records: list[Any]) -> dict[str, str]:
    """For the speakers of a help desk, a clinic or a lesson."""
    words = set(re.findall(r"""['"](\w+)['"]""", str(records).lower()))
    usual = {name: role for role, names in USUAL_ROLES.items() for name in names if name in words}
    return usual | job.columns.roles if len(set(usual.values())) == 2 or len(usual) == 1 else {}


def with_validation(found: Survey, spec: SourceSpec, files: list[InputFile], store: Store) -> Survey:
    """Takes `spec` as the lane's validation source, if it has documents of its own."""
    job = replace(found.job, split=spec.split)
    held = _measured(_detected(replace(found, spec=spec, files=files, job=job), store), store)
    if not len(held.lengths):
        return found
    # In the same files, records that name no split would be on both sides.
    if (
        files == found.files
        and len(held.lengths) > found.account.dropped["other_split"] + held.account.extra_parts
    ):
        return found
    if held.totals.unsupported() and found.job.options.unsupported == "stop":
        found = _tried(found, store, unsupported="inline") or found
    return replace(found, validation=spec, has_validation=True)


def _conversations(job: Job, records: list[Any]) -> Iterator[list[Message]]:
    """A text stands for one reply."""
    reader = reader_for(job)
    for record in records:
        with contextlib.suppress(Rejected):
            if job.holds == "chat":
                yield reader.read(record).messages
            else:
                yield [{"role": "assistant", "content": text_of(record, job.field)}]


def _are_pairs(job: Job, records: list[Any], conversations: list[list[Message]]) -> bool:
    """Whether each is a prompt and a completion in columns of their own."""
    reader = reader_for(job)
    in_columns = all(
        isinstance(record, dict) and "messages" not in reader.parts_of(record) for record in records
    )
    return in_columns and all(list(map(len, turns)) == [2, 2] for turns in conversations)


def _refuse_if_unusable(found: Survey) -> None:
    account, faults = found.account, "".join(f"\n  {fault}" for fault in found.faults)
    faults += "".join(f"\n{advice}" for reason, advice in _ADVICE.items() if account.dropped[reason])
    if not account.records:
        raise ShardmillError(f"{found.files[0].name} has no records, so there is no usable document.")
    if not len(found.lengths):
        faults += "\nTo keep some, name the column that marks them in --where." * any(
            map(account.dropped.get, _MARKED)
        )
        dropped = f" Dropped: {reasons(account.dropped)}." if account.dropped else ""
        start = "" if found.whole else " at its start"
        raise ShardmillError(f"{found.files[0].name} has no usable document{start}.{dropped}{faults}")
    if found.broken > found.spec.max_broken * account.records:
        fix = one_cause(account.dropped, account.records)
        fix = fix or "Mend them, or give a share above that, as in `--max-broken 0.5`, to drop them."
        raise ShardmillError(
            f"{found.broken:,} of the {account.records:,} records read from `{found.name}` are broken. {fix}{faults}"
        )


def _pieces(found: Survey, store: Store) -> Iterator[tuple[InputFile, PieceRange, float]]:
    """Each with the bytes of its file that it stands for."""
    for file in found.files:
        spans = cut_file(file, found.spec.reading, store)
        total = sum(span.size for span in spans) or 1
        yield from ((file, span, file.size * span.size / total) for span in spans)


def _measured(blank: Survey, store: Store) -> Survey:
    found, job = Survey(blank.name, blank.spec, blank.files, blank.job, list(blank.guesses)), blank.job
    lengths, hashes, read, covered, before = [found.lengths], [found.hashes], 0, 0.0, 0
    for file, span, share in _pieces(found, store):
        key = job.piece_key(tokenize_piece(job, file, found.spec.reading, span, store)[0])
        head = store.head(key)
        assert head is not None
        piece, table = head
        unit = format_named(span.format).unit
        before = before if unit == "byte" and span.start else span.start
        place = f"{file.name}, {detected_in([span]).get('numbered', 'line' if unit == 'byte' else unit)}"
        found.account.add(found.name, piece, file.name)
        found.broken += piece.broken
        # What a wrong guess causes comes before records that are merely empty.
        for row, reason, detail in sorted(piece.examples, key=lambda example: example[1] == "empty"):
            if len(found.faults) < FAULTS_SHOWN:
                found.faults.append(
                    f"{place} {before + row}: {reason.replace('_', ' ')}{detail and f' ({detail})'}"
                )
        if len(table) and not found.first:
            found.first = key, f"{place} {before + int(table['row'][0])}"
        lengths.append(table["length"])
        hashes.append(table["hash"])
        if job.kind == "chat" and len(table):
            found.widest_exchange = max(found.widest_exchange, _widest_exchange(store.documents(key)))
        read, covered, before = read + span.size, covered + share, before + piece.rows
        if read >= BYTES_READ:
            found.whole, found.scale = False, found.size / covered
            break
    found.lengths, found.hashes = np.concatenate(lengths), np.concatenate(hashes)
    if job.tokenizer.is_trained:  # until it is, each byte is a token
        found.lengths = -(-found.lengths.astype(np.int64) // BYTES_PER_TOKEN)
    return found


def _widest_exchange(documents: Documents) -> int:
    """A later reply needs the turns since the one before it, and the conversation's opening for its system prompt."""
    assert documents.mask is not None
    edges = np.flatnonzero(np.diff(documents.mask != 0, prepend=False, append=False))
    starts, stops, bounds = edges[::2], edges[1::2], bounds_of(documents.table["length"])
    owners = np.searchsorted(bounds, starts, "right") - 1
    firsts = np.searchsorted(owners, owners)
    is_first = firsts == np.arange(len(owners))
    widths = np.where(is_first, stops, stops - np.roll(stops, 1) + starts[firsts]) - bounds[owners]
    return int(widths.max(initial=0))
