"""What a column may hold, by its name and its values.

The shapes read only the names that leave no doubt. This judges all the others: whether one that went unread may
matter, and which to offer when a build or `init` has to ask.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal

from shardmill.base.patterns import lazy_pattern
from shardmill.lanes.judgements import judgement_kind
from shardmill.lanes.records import value_at
from shardmill.tokenizing.chat.shapes.nodes import parsed

Meaning = Literal[
    "mark", "metadata", "judgement", "heading", "grounding", "asking", "content", "commentary", "prompt", "reply",
    "setting", "avoided",
]  # fmt: skip
_BY_LAST_WORD: dict[Meaning, str] = {
    # Never text, however long.
    "mark": """id identifier ip uuid guid uid idx index url uri link href date time timestamp datetime ts created
        updated at hash sha md digest signature status usage logprob model""",
    "metadata": """source dataset subset split dump domain host site path file filename name author creator publisher
        licence license lang language country state generator version type kind category categories subcategory
        subcategories tag topic subject keyword section chapter area department genre task level difficulty quality
        reason agent length count size score rating from template copyright""",
    "heading": """title headline heading subject name titre titel titular titulo título titolo tytuł başlık judul
        заголовок название 标题 標題 タイトル 제목 العنوان शीर्षक""",
    # What a reply is about, in any shape.
    "grounding": """context passage paragraph article document doc evidence schema table code snippet choice option
        attachment chunk system""",
    # What else may be half of a pair's prompt.
    "asking": "text content body sentence input instruction prompt question query history hint fact",
    "prompt": "human",
}
_BY_ANY_WORD: dict[Meaning, str] = {
    # However short, these are what a model was meant to see, or to be kept from.
    "content": """text content body message conversation chat dialog dialogue prompt instruction question query
        context passage history system input output response completion answer solution reply replies chosen rejected
        choice option ending distractor reasoning thinking thought tool function hint formula equation smiles""",
    # What was written about an exchange, or is another version of it.
    "commentary": """explanation rationale justification reason reasoning feedback critique comment note remark
        annotation title rejected reference gold truth original orig raw seed translated translation en english answer
        solution output response completion reply test testcase meta metadata info rubric label eval evaluation judge
        aliases normalized""",
    "prompt": "prompt question instruction query problem input user ask",
    "reply": "answer response completion output reply solution target assistant summary highlights tldr sql",
    # On neither side of an exchange.
    "setting": "system context passage meta",
    # Never offered as what to train on.
    "avoided": "rejected negative incorrect wrong label class",
}
_WORDS = lazy_pattern(r"[A-Z]?[a-z\x80-\U0010ffff]+|[A-Z]+(?![a-z])")
# Thai, Lao, Myanmar, Khmer, kana and Han, which put no spaces between words.
_UNSPACED = lazy_pattern("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{3}")
PROSE_WORDS, METADATA_WORDS, JUDGED_CHARACTERS, LONGEST_PARSED, DEPTH = 3, 9, 400, 10_000, 3
NOT_TEXT: frozenset[Meaning] = frozenset(("mark", "metadata"))


@lru_cache(4096)
def meanings(name: str) -> frozenset[Meaning]:
    """All that the last part of a dotted name suggests. A `question_id` is a mark, and so it is no content."""
    words = [word.lower() for word in _WORDS.findall(name.rpartition(".")[2])] or [""]
    found: set[Meaning] = {
        meaning
        for table, own in ((_BY_LAST_WORD, words[-1:]), (_BY_ANY_WORD, words))
        for meaning, listed in table.items()
        if {*own, *(word.removesuffix("s") for word in own)}.intersection(listed.split())
    }
    if "mark" in found or words in (["cache", "control"], ["response", "metadata"]):
        return frozenset(["mark"])
    if judgement_kind(name) in ("label", "good", "unclear"):
        return frozenset(found - {"metadata", "content"} | {"judgement"})
    if "metadata" in found or words[0] in ("score", "num", "n", "is", "has"):
        return frozenset(found - {"content"} | {"metadata"})
    return frozenset(found)


def is_prose(text: str, words: int = PROSE_WORDS) -> bool:
    start = text[:JUDGED_CHARACTERS]
    if " " not in start and "\n" not in start and start.isascii():
        return False
    spaced = start.split()
    if len(spaced) >= METADATA_WORDS and not start.startswith(("{", "[")):  # code and mathematics too
        return True
    unspaced = 0 if start.isascii() else len(_UNSPACED.findall(start))
    return unspaced + sum(word[0].isalpha() for word in spaced) >= words


def texts_in(name: str, value: Any, depth: int = 8) -> Iterator[str]:
    """The values in an unread column that are more than metadata."""
    meant = meanings(name)
    if isinstance(value, str) and value.startswith(("[", "{")) and len(value) <= LONGEST_PARSED:
        value = parsed(value)
    if isinstance(value, str):
        words = METADATA_WORDS if meant & NOT_TEXT else PROSE_WORDS
        if (
            value.strip()
            and value.lower() not in ("true", "false")
            and ("content" in meant or is_prose(value, words))
        ):
            yield value
    elif isinstance(value, dict) and depth:
        for key, inner in value.items():
            if type(inner) is int or type(inner) is float or inner is None:
                continue
            unnamed = "content" in meant and (key == "value" or isinstance(inner, list))
            yield from texts_in(name if unnamed else str(key), inner, depth - 1)
    elif isinstance(value, list) and value and depth:
        if not isinstance(value[0], int | float):
            for item in value:
                yield from texts_in(name, item, depth - 1)
        elif name.lower() in ("choices", "options"):
            yield from map(str, value)


def mostly(values: Sequence[Any], test: Callable[[Any], object]) -> bool:
    return 2 * sum(bool(test(value)) for value in values) >= len(values)


class FirstRecords:
    """A file's first records, by column."""

    def __init__(self, file: str, records: list[Any]) -> None:
        self.file, self.records = file, records
        self.names = list(
            dict.fromkeys(str(key) for each in records if isinstance(each, dict) for key in each)
        )

    def values(self, column: str) -> list[Any]:
        """One for each record."""
        return [value_at(record, column) for record in self.records]

    @cached_property
    def cells(self) -> dict[str, list[Any]]:
        """The values that are not null, of each column that is not rare. Nested keys are dotted columns too."""

        def walk(record: Any, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
            for key, value in record.items() if isinstance(record, dict) and depth else ():
                if value is not None:
                    yield f"{prefix}{key}", value
                    yield from walk(value, f"{prefix}{key}.", depth - 1)

        cells = defaultdict(list)
        for record in self.records:
            for column, value in walk(record, "", DEPTH):
                cells[column].append(value)
        return {column: values for column, values in cells.items() if 10 * len(values) >= len(self.records)}

    @cached_property
    def usable(self) -> list[str]:
        """The columns that may be offered for training."""
        return [name for name in self.cells if not any("avoided" in meanings(x) for x in name.split("."))]

    def texts(self, column: str) -> list[str]:
        return [value for value in self.cells.get(column, ()) if isinstance(value, str)]

    def size(self, column: str) -> int:
        return sum(map(len, self.texts(column)))

    def has_prose(self, column: str) -> bool:
        texts, meant = self.texts(column), meanings(column)
        words = METADATA_WORDS if "metadata" in meant else PROSE_WORDS
        return bool(texts) and (
            "content" in meant or ("mark" not in meant and mostly(texts, lambda text: is_prose(text, words)))
        )

    def has_questions(self, column: str) -> bool:
        return mostly(self.texts(column), lambda text: text.rstrip().endswith(("?", "？", "؟")))

    def sides(self, prompt: str | None = None) -> tuple[str | None, list[str]]:
        """The likely prompt, and the likely responses. By their names, or else by their order."""
        meant = {column: meanings(column) for column in self.usable if self.texts(column)}
        texts = [column for column in meant if not meant[column] & {"mark", "judgement"}]
        prose = [c for c in texts if self.has_prose(c) and not meant[c] & {"setting", "heading"}]
        # Beside a `question`, a `query` is what answers it.
        asking = [column for column in texts if "prompt" in meant[column]]
        asking.sort(key=lambda column: (column not in prose, not self.has_questions(column)))
        others = [c for c in prose + texts if "reply" not in meant[c] and self.has_prose(c)]
        prompt = prompt or next(iter(asking + others + prose), None)
        rest = [column for column in texts if column != prompt]
        return prompt, (
            [column for column in rest if "reply" in meant[column]]
            or [column for column in rest if column in prose]
            or [column for column in rest if not meant[column] & {"metadata", "content"}]
        )
