"""Decides where the documents of a plain text file end, from its first lines and the files beside it.

Where that is unclear, text stays together: a missing EOS costs less than a false one.
"""

import contextlib
import itertools
import re
import statistics
from collections import Counter

from shardmill.base.digests import bytes_digest
from shardmill.base.errors import ShardmillError
from shardmill.base.patterns import lazy_pattern
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats.decoding import Head, head_of, text_blocks
from shardmill.sources.formats.detection import is_prose
from shardmill.sources.passages import CONTINUOUS

# What the other values of `separator` look for. Any that is not named here is a marker, and is found as it is.
_LINE_START = r"^(?:\xef\xbb\xbf)?"
PATTERNS = {
    "blank_line": r"\n[ \t\r]*\n",
    "doc_tags": _LINE_START + r"<doc(?: [^\n]{0,2000})?>[ \t\r]*$|</doc>[ \t\r]*$",
    # WikiText's tables leave lines such as ` = Goals ; A = `, which are no titles.
    "title": _LINE_START + r"(?= ?= [^=\n](?:(?! ; )[^\n]){0,500} =[ \t\r]*$)",
}
_RULE = lazy_pattern(r"([-=*_#~])\1{2,}|%%?|\* \* \*")
END_MARKERS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|eos|>", "<|eod|>", "<|endofdoc|>"),
    *("</s>", "<eos>", "<EOS>", "[EOS]", "<eod>", "<EOD>"),
)

_CHAT = lazy_pattern(
    r"(<s>|<bos>|<\|begin_of_text\|>)? ?(<\|(im_start|start_header_id|system|user)\|>|<start_of_turn>|\[INST\])"
)
_REPLY = lazy_pattern(r"assistant|model|\[/INST\]")

START_BYTES = 256
BYTES_SEARCHED = 8 << 20  # for the first marker or line feed of what seems to be one text
LARGEST_WHOLE = 8 << 20


def pattern_of(separator: str) -> re.Pattern[bytes]:
    if separator in PATTERNS:
        return re.compile(PATTERNS[separator].encode(), re.MULTILINE)
    marker = re.escape(separator.encode()).replace(b"\\\n", rb"\r?\n")
    if _RULE.fullmatch(separator):  # within a line, it is punctuation
        return re.compile(rb"^[ \t]*%b[ \t\r]*$" % marker, re.MULTILINE)
    return re.compile(marker + rb"[ \t]*" * (not separator.endswith("\n")))


def decide(file: InputFile, reading: Reading) -> dict[str, str]:
    """The file's `separator`. One that was detected comes with a short hash of the file's `start`.

    The lock keeps both. The decision stands while the file starts as it did, so an append cannot change it.
    """
    if reading.separator:
        return {"separator": reading.separator}
    head, pinned = head_of(file, reading), dict(file.detected)
    if pinned and "start" not in pinned:
        return pinned
    outgrown = pinned.get("separator") == "file" and file.size > LARGEST_WHOLE
    if pinned and not outgrown and pinned["start"] == _start(head, int(pinned["start"].partition(":")[0])):
        return pinned
    size = min(START_BYTES, len(head.text.rstrip()))
    return {"separator": _detect(file, reading, head), "start": _start(head, size)}


def _start(head: Head, size: int) -> str:
    return f"{size}:{bytes_digest(head.text[:size])[:4]}"


def _detect(file: InputFile, reading: Reading, head: Head) -> str:
    text = head.text.decode(errors="replace").replace("\r\n", "\n").rstrip("\x1a")
    lines = [line.rstrip().lstrip("\ufeff") for line in text.split("\n")[: None if head.whole else -1]]
    if is_prose(file.name):
        found = CONTINUOUS
    elif marked := _marker(text) or _markup(lines):
        return marked
    else:
        found = _by_layout(lines)
        if not head.whole and (found == CONTINUOUS or sum(map(bool, lines)) < 2):
            with contextlib.closing(text_blocks(file, reading, BYTES_SEARCHED)) as blocks:
                more = next(blocks)
            if marked := _marker(more.decode(errors="replace").replace("\r\n", "\n")):
                return marked
            found = found if b"\n" in more.strip() else CONTINUOUS
    if file.among == "articles" and head.whole:
        return "file"
    if _CHAT.match(text.lstrip()) and file.among != "many" and not is_prose(file.name):
        if all(_CHAT.match(line) and _REPLY.search(line) for line in lines if line):
            return "line"
        raise ShardmillError(
            f"{file.name} has chat markers, and does not show where a conversation ends. Set the source's "
            "`separator` to `blank_line`, `file` or a marker, or save each conversation as a line of JSON."
        )
    # A lone text needs passages to have a validation split. One of many is better filtered and shuffled whole.
    fits = file.among in ("many", "articles") and not head.compression and file.size <= LARGEST_WHOLE
    return "file" if found == CONTINUOUS and (fits or (head.whole and file.among != "alone")) else found


def _marker(text: str) -> str | None:
    """One that ends a line or joins two texts. A sentence about the marker does neither."""
    for marker in END_MARKERS:
        if count := text.count(marker):
            own = re.escape(marker)
            alone = re.search(rf"(?m)^ *{own} *$", text)
            between = re.findall(rf"(?m){own}(?: *$|(?=\w|<)|(?<=[.!?\"] {own})|(?<=[.!?\"\n]{own}))", text)
            if alone or (len(between) > 1 and 2 * len(between) > count):
                return marker
    return None


def _markup(lines: list[str]) -> str | None:
    first = next(filter(None, lines), "").encode()
    return next((name for name in ("doc_tags", "title") if pattern_of(name).match(first)), None)


_SENTENCE_END = lazy_pattern(r"[.!?…。！？។៕؟۔।॥።։][\"'”’“»«)\]」』）]*$")
_SENTENCE_WITHIN = lazy_pattern(r"[.!?។؟۔।] |[。！？]")
_CLAUSE_END = tuple(",;:—，、；：،")
_CHAPTER = lazy_pattern(
    r"(?i)\W{0,4}((chapter|kapitel|chapitre|cap[ií]tulo|capitolo|hoofdstuk|rozdział|глава|act|scene"
    r"|article|artikel|art[ií]culo|статья) "
    r"(\d+|[ivxlc]+|one|two)\b"
    r"|(?<=§) ?\d+|第.{1,6}[章回条]|제 ?\d+ ?장)"
)
_SPEAKER = lazy_pattern(r"(?:\W?\d[\d\W]*(?:[APap][Mm]\W+)?)?(?:<(\S{1,30})> |(\w[\w .'-]{0,30})(?:: |：))")
WIDEST_WRAP, HEADING_CHARACTERS, LINES_OF_A_DOCUMENT = 132, 60, 100


def _by_layout(lines: list[str]) -> str:
    blocks = [list(block) for filled, block in itertools.groupby(lines, bool) if filled]
    filled = [line for block in blocks for line in block]
    if len(filled) < 2:
        return "line"
    if rule := _rule(filled, len(blocks)):
        return rule
    if _is_one_text(filled, blocks):
        return CONTINUOUS
    if len(blocks) == 1 or len(filled) > LINES_OF_A_DOCUMENT * len(blocks):  # a few stray blank lines
        return CONTINUOUS if _is_talk(filled) else "line"
    # Blocks of one line may be a book's paragraphs, and blocks that start alike are a play's speeches.
    bodies = [line for block in blocks for line in block[1:]]
    labels = Counter(block[0] for block in blocks if len(block[0]) < 30)
    speeches = 2 * sum(count for count in labels.values() if count > 1) > len(blocks)
    several = 2 * sum(len(block) > 1 for block in blocks) > len(blocks)
    return "blank_line" if several and not speeches and _share(bodies, _SENTENCE_END) >= 0.7 else CONTINUOUS


def _is_talk(lines: list[str]) -> bool:
    """Whether a few speakers take turns, as in a chat's export or an interview."""
    speakers = Counter(found[1] or found[2] for line in lines if (found := _SPEAKER.match(line)))
    again = [count for count in speakers.values() if count > 1]
    return len(again) > 1 and sum(again) > 0.6 * len(lines)


def _rule(lines: list[str], blocks: int) -> str | None:
    """A repeated line such as `---`. In a text with paragraphs, it may as well be a change of scene."""
    rules = Counter(line.strip() for line in lines if _RULE.fullmatch(line.strip()))
    if len(rules) != 1:
        return None
    rule, count = rules.popitem()
    above = [line for line, after in itertools.pairwise(lines) if after.strip() == rule]
    ends_texts = rule[0] == "%" or (blocks <= 2 * count + 1 and _share(above, _SENTENCE_END) >= 0.5)
    return rule if count > 1 and ends_texts else None


def _is_one_text(lines: list[str], blocks: list[list[str]]) -> bool:
    """Whether the lines are wrapped prose, verse, indented text or a book's chapters."""
    headings = [line for line in lines if len(line) < HEADING_CHARACTERS and _CHAPTER.match(line)]
    if any(
        line in lines[:5] or len(headings) > 1 for line in headings if not _SENTENCE_END.search(line[12:])
    ):
        return True
    indented = sum(line.startswith(("  ", "\t", "\u3000")) for line in lines)
    clauses = sum(line.endswith(_CLAUSE_END) for line in lines)
    if len(lines) > 3 and max(indented, clauses) > max(1, 0.25 * len(lines)):
        return True
    width = statistics.quantiles(map(len, lines), n=10, method="inclusive")[-1]
    broken = [
        (line, after)
        for block in blocks
        for line, after in itertools.pairwise(block)
        if not _SENTENCE_END.search(line)
    ]
    full = [after.lstrip() for line, after in broken if len(line) >= 0.75 * width]
    return (
        width <= WIDEST_WRAP
        and len(full) >= max(0.6 * len(broken), 0.3 * (len(lines) - len(blocks)), 1)
        and 3 * sum(after[0].isalpha() and not after[0].isupper() for after in full) >= len(full)
        and _share(lines, _SENTENCE_END) + _share(lines, _SENTENCE_WITHIN) >= 0.1
    )


def _share(lines: list[str], pattern: re.Pattern[str]) -> float:
    return sum(bool(pattern.search(line)) for line in lines) / (len(lines) or 1)
