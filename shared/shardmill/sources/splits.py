"""Which split a file belongs to, by its name."""

import re

from shardmill.base.patterns import lazy_pattern
from shardmill.sources.formats.detection import format_by_name, is_archive, is_code, is_prose

EVERY_SPLIT = "all"  # as a source's `split`
# The words that `datasets` knows splits by.
_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
}
_SPLIT_WORD = lazy_pattern(rf"(?<![a-z ])({'|'.join(_SPLITS)})(?:set)?(?![a-z ])")
_SPLIT_FOLDER = lazy_pattern(rf"(?:split=)?({'|'.join(_SPLITS)})(?:[-_]?(?:set|split))?")


def split_named(word: str) -> str | None:
    """`train`, `validation` or `test`, if the word is a usual name of one."""
    return _SPLITS[found[1]] if (found := _SPLIT_FOLDER.fullmatch(word.strip().lower())) else None


def split_of(name: str) -> str | None:
    """The split that the file's name, or else the nearest folder or archive above it, is named for."""
    *folders, last = name.lower().split("/")
    # `test_parser.py` and `testing.md` are no splits, though `test/a.md` may be in one.
    own = None if is_code(last) or is_prose(last) else _split_in(last)
    above = (_split_in(part) if is_archive(part) else split_named(part) for part in reversed(folders))
    return own or next(filter(None, above), None)


def _split_in(name: str) -> str | None:
    splits = (_SPLITS[word] for word in _SPLIT_WORD.findall(name))
    return min(splits, key=["train", "test", "validation"].index, default=None)


def splits_among(names: list[str], documents: bool) -> dict[str, str]:
    """The split of each file that has one. `documents` is whether each file is one document.

    An article may be called `blood-test.txt`, and a manual may have a folder `dev`. Such names count only
    beside a training split.
    """
    found = {name: split for name in names if (split := split_of(name))}
    by_folder = _by_sibling_folders(names)
    if "train" in found.values() and not documents:
        return by_folder | found
    paired = any(_is_plainly_named(name) for name, split in found.items() if split == "train")
    return by_folder | {
        name: split
        for name, split in found.items()
        if (paired and _is_plainly_named(name)) or not (documents or is_prose(name) or is_code(name))
    }


def _by_sibling_folders(names: list[str]) -> dict[str, str]:
    """`news-test/` is a split beside `news-train/`."""
    folders = {name.lower().rpartition("/")[0] for name in names}
    places = {}
    for folder in folders:
        if word := next(reversed(list(_SPLIT_WORD.finditer(folder))), None):
            places[folder] = (
                (folder[: word.start()], folder[word.end() :].partition("/")[0]),
                _SPLITS[word[1]],
            )
    trained = {place for place, split in places.values() if split == "train"}
    paired = trained & {place for place, split in places.values() if split != "train"}
    splits = {folder: split for folder, (place, split) in places.items() if place in paired}
    return {name: splits[folder] for name in names if (folder := name.lower().rpartition("/")[0]) in splits}


def _is_plainly_named(name: str) -> bool:
    *folders, last = name.split("/")
    return any(map(split_named, [*folders, last.partition(".")[0] if format_by_name(last) else ""]))


def is_in_split(name: str, own: str | None, wanted: str) -> bool:
    """`own` is the file's split. A `wanted` one with a name of its own, such as `test_sft`, is looked for."""
    if usual := split_named(wanted):
        return (own or "train") == usual
    return wanted == EVERY_SPLIT or bool(
        re.search(rf"(?<![a-z]){re.escape(wanted.lower())}(?![a-z])", name.lower())
    )
