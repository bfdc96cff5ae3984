"""Which of the files that a source's paths name are read, and what is said about the others."""

import fnmatch
import glob
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

from shardmill.base.digests import digest
from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.base.notes import Notes
from shardmill.base.patterns import lazy_pattern
from shardmill.base.store import Store
from shardmill.recipe.source import HeldOutSpec, SourceSpec
from shardmill.sources.archives import Member
from shardmill.sources.files import Among, InputFile, Listing, LocalFile
from shardmill.sources.formats.decoding import text_blocks
from shardmill.sources.formats.detection import (
    format_by_name,
    is_code,
    is_description,
    is_page,
    is_page_asset,
    is_prose,
    uncompressed_name,
)
from shardmill.sources.splits import EVERY_SPLIT, is_in_split, split_named, split_of, splits_among

NAMES_SHOWN = 3
# Keys share `ignore` with files, and `messages.*` must not leave out `messages.jsonl`.
_FILE_PATTERN = lazy_pattern(r".*/.*|.*\.\w+")
_NOTES = {
    "skipped_files": "skips {count} ({suffixes}) beside its data. To read code or prose, give it a source with "
    "`format: document` and a pattern for it. To silence this, add a pattern to `ignore`.",
    "side_files": "leaves out {count} ({suffixes}), as known side files or by `ignore`.",
    "copied_files": "has the same data twice, through a link, an archive or a compressed copy, and reads it once. "
    "It leaves out {count}: {names}. To silence this, narrow `path` or add a pattern to `ignore`.",
    "split_files": "leaves out {count} named like a test or validation split: {names}. `split: all` reads them.",
    "withheld_files": "leaves out {count} that a withheld lane reads.",
}


class Listed(NamedTuple):
    """One of a source's paths."""

    parts: list[str]  # the last few
    listing: Listing
    is_split: bool  # the Hub gave one split's files


class ChosenFiles(NamedTuple):
    files: list[InputFile]
    unread: dict[str, list[str]]  # a note's kind -> the files that it is about

    def report(self, source: str, notes: Notes) -> None:
        for kind, names in self.unread.items():
            if names:
                text = _NOTES[kind].format(
                    count=f"{len(names):,} file{'s' * (len(names) > 1)}",
                    names=listed(names, NAMES_SHOWN),
                    suffixes=count_by_suffix(names),
                )
                notes.add(source, kind, f"Source `{source}` {text}")


def select(
    paths: list[Listed],
    spec: SourceSpec,
    store: Store,
    locked: Collection[str] | None,
    withheld: Collection[str] = (),
) -> ChosenFiles:
    """A file that `locked` names is never left out. `withheld` holds the versions of files that must be."""
    files = _distinct([path.listing.files for path in paths])
    exact = [path for path in paths if _names_one_file(path)]
    named = {file.version for path in exact for file in path.listing.files}
    patterns = [pattern for pattern in spec.ignore if _FILE_PATTERN.fullmatch(pattern)]
    secret = {file.name for file in files if file.version in withheld}
    found = [file for file in files if file.version not in named and file.name not in secret]
    ignored = {file.name for file in found if patterns and _matches(file.name, patterns)}
    beside = _beside_the_data([file for file in found if file.name not in ignored], spec)
    rest = [file for file in files if not any(file.name in names for names in (secret, ignored, beside))]
    others = _other_splits(rest, paths, named, spec, strict=locked is None)
    copies = set(_copies([file for file in rest if file.name not in others], spec, store))
    left_out = (ignored | beside | others | copies).difference(locked or ()) | secret
    exact_names = {path.parts[-1] for path in exact}
    skipped = beside.intersection(left_out).union(
        name for path in paths for name in path.listing.skipped if name.rpartition("/")[2] not in exact_names
    )
    known = {
        name
        for name in skipped | (left_out - secret)
        if is_description(name) or _matches(name, spec.ignore, split_of(name))
    }
    unread = {
        "skipped_files": skipped - known,
        "side_files": known,
        "copied_files": (copies & left_out) - known,
        "split_files": set() if spec.split else (others & left_out) - known,
        "withheld_files": secret,
    }
    taken = [file for file in files if file.name not in left_out]
    return ChosenFiles(_placed(taken, spec), {kind: sorted(names) for kind, names in unread.items()})


def _names_one_file(path: Listed) -> bool:
    return path.parts[-1:] == [file.name.rpartition("/")[2] for file in path.listing.files[:2]]


def splits_of_files(files: list[InputFile], spec: SourceSpec) -> dict[str, str]:
    documents = spec.format == "document" or (not spec.format and _among(files) == "articles")
    return splits_among([file.name for file in files], documents)


def _other_splits(
    files: list[InputFile], paths: list[Listed], named: set[str], spec: SourceSpec, strict: bool
) -> set[str]:
    """The names of the files that are not of the source's `split`. Without one, `path` may name any."""
    wanted = spec.split or (EVERY_SPLIT if isinstance(spec, HeldOutSpec) else "train")
    given = {file.version for path in paths if path.is_split for file in path.listing.files}
    files = [file for file in files if file.version not in given]
    splits = splits_of_files(files, spec)
    others = {file.name for file in files if not is_in_split(file.name, splits.get(file.name), wanted)}
    if spec.split and not splits and len(others) == len(files):
        return set()  # a column may tell the records' splits
    names = {file.version: file.name for file in files}
    for path in paths if not spec.split else ():
        own = {names[file.version]: file for file in path.listing.files if file.version in names}
        # A folder `test` that holds `train.jsonl` too is no split.
        parts = path.parts if own.keys() <= others else [part for part in path.parts if glob.has_magic(part)]
        asked = {split_of(part) for part in parts[-1:]} | {split_named(part) for part in parts}
        others -= {name for name, file in own.items() if file.version in named or splits.get(name) in asked}
    if strict and files and len(others) == len(files) and not (given or spec.optional):
        choices = " or ".join(f"`split: {split}`" for split in sorted({*splits.values(), EVERY_SPLIT}))
        raise ShardmillError(
            f"no file is of the split `{wanted}`: it has {listed(sorted(others), NAMES_SHOWN)}. Set {choices}."
        )
    return others


def _holds_records(file: InputFile) -> bool:
    return format_by_name(file.name) not in (None, "text", "html")


def _beside_the_data(files: list[InputFile], spec: SourceSpec) -> set[str]:
    """`DATASHEET.md` beside records, a style sheet beside pages, or a PDF beside its extracted text.

    Files that outnumber and outweigh the data are not taken for that.
    """
    if spec.format in ("text", "document"):
        return set()
    own = [file for file in files if not is_page_asset(file.name)]
    rivals = [f for f in own if _holds_records(f) or (is_code(f.name) and not is_page(f.name))]
    if sum(is_page(file.name) for file in own) > len(rivals):  # a web site
        texts = [f for f in own if format_by_name(f.name) not in (None, "json") or is_prose(f.name)]
        return {file.name for file in files} - {file.name for file in texts}
    records = [file for file in files if _holds_records(file)]
    plain = {file.name.removesuffix(".txt") for file in files if file.name.endswith(".txt")}
    if len(records) > 2 and all(file.name.removesuffix(".json") in plain for file in records):
        return {file.name for file in records}  # each text's metadata, as WebDataset keeps it
    if (
        records
        and len(plain) > len(records)
        and all(_CATALOG.fullmatch(file.name.lower()) for file in records)
    ):
        return {file.name for file in records} | _beside_the_data(
            [f for f in files if f not in records], spec
        )
    data = records or [file for file in files if format_by_name(file.name) or is_prose(file.name)]
    stems = {file.name.rpartition(".")[0] for file in data}
    pdfs = [file for file in files if file.name.lower().endswith(".pdf")]
    others = [file for file in files if is_code(file.name) or (records and is_prose(file.name))]
    others += pdfs if records else []
    is_minor = len(others) <= len(data) or sum(f.size for f in others) < sum(f.size for f in data)
    extracted = [file for file in pdfs if file.name.rpartition(".")[0] in stems]
    return {file.name for file in extracted + others * is_minor}


_CATALOG = lazy_pattern(r"(.*[/_])?(metadata|index|catalog(ue)?|manifest|labels)\.(csv|tsv|jsonl?)")
MANY_FILES, LONGEST_ARTICLE = 20, 64 << 10
_PART = lazy_pattern(r"(?<![a-z])(part|shard|chunk|split|corpus|lines|sentences)(?![a-z])|\d-of-\d")


def _among(files: list[InputFile]) -> Among:
    """Text files that are short for their number are articles, unless they are named as parts of a corpus."""
    texts = [file for file in files if not (_holds_records(file) or is_page(file.name))]
    if len(texts) < 2:
        return "alone"
    lasts = [file.name.rpartition("/")[2].lower() for file in texts]
    parts = sum(
        bool(_PART.search(last) or split_of(last) or uncompressed_name(last) != last) for last in lasts
    )
    short = statistics.median(file.size for file in texts) <= min(LONGEST_ARTICLE, len(texts) << 10)
    if len(texts) > 2 and short and 2 * parts < len(texts):
        return "articles"
    return "many" if len(texts) >= MANY_FILES else "few"


def _placed(files: list[InputFile], spec: SourceSpec) -> list[InputFile]:
    """Tells each file that may be plain text what lies beside it."""
    if spec.format:
        return files
    among, records = _among(files), any(map(_holds_records, files))
    # A held-out text is matched line by line, and across lines too.
    detected = (("separator", "line"),) if isinstance(spec, HeldOutSpec) else ()
    return [
        file
        if _holds_records(file) or is_page(file.name)
        else replace(
            file, detected=detected, among="records" if records and not format_by_name(file.name) else among
        )
        for file in files
    ]


def count_by_suffix(names: Sequence[str]) -> str:
    """`12 .py, 1 .sh`. The names of files that were not read stay out of a release."""
    suffixes = (PurePosixPath(name).suffix.lower() for name in names)
    counts = Counter(suffix if suffix[1:].isalnum() else "other" for suffix in suffixes)
    return listed([f"{count:,} {suffix}" for suffix, count in counts.most_common()], 5)


def _matches(name: str, patterns: Sequence[str], split: str | None = None) -> bool:
    """A pattern may match the whole name, any part of it, the name without suffixes, or the split."""
    *folders, last = name.lower().split("/")
    forms = [name.lower(), *folders, last, last.partition(".")[0], split or last]
    return any(fnmatch.filter(forms, pattern.lower().rstrip("/")) for pattern in patterns)


def _distinct(groups: list[list[InputFile]]) -> list[InputFile]:
    """Takes a file that two paths match once. A second file of one name is `2/<name>`, or the next that is free."""
    files: list[InputFile] = []
    versions: set[str] = set()
    for group in groups:
        files += [file for file in group if file.version not in versions]
        versions |= {file.version for file in group}
    own, given = {file.name for file in files}, set[str]()
    counts: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
    for at, file in enumerate(files):
        if file.name in given:
            free = (name for count in counts[file.name] if (name := f"{count}/{file.name}") not in own)
            files[at] = replace(file, name=next(free))
        given.add(file.name)
    return files


def _copies(files: list[InputFile], spec: SourceSpec, store: Store) -> Iterator[str]:
    """The names of files that hold nothing but what another one does."""
    by_inode: dict[str, list[LocalFile]] = defaultdict(list)
    for file in files:
        if isinstance(file, LocalFile):
            by_inode[file.version].append(file)
    # The name without a link in it is kept, since a link such as `latest` moves on.
    links = {
        link.name for same in by_inode.values() if len(same) > 1 for link in sorted(same, key=_is_linked)[1:]
    }
    yield from sorted(links)
    # An archive often lies beside the files that were unpacked from it.
    loose = {(f.name.rpartition("/")[2], f.size): f for f in files if not isinstance(f, Member)}
    kept: dict[str, InputFile] = {}
    for file in files:
        twin = isinstance(file, Member) and loose.get((file.name.rpartition("/")[2], file.size))
        stem = uncompressed_name((twin or file).name)
        if file.name not in links and (other := kept.setdefault(stem, file)) is not file:
            key = digest("copy", other.version, file.version, spec.encoding)
            if (memo := store.memo(key)) is None:
                store.put_memo(key, memo := [_contained(other, file, spec)])
            if memo[0] is not None:
                copy, kept[stem] = (file, other) if memo[0] else (other, file)
                yield copy.name


def _is_linked(file: LocalFile) -> bool:
    return any(path.is_symlink() for path in [file.path, *file.path.parents][: file.name.count("/") + 1])


def _contained(first: InputFile, second: InputFile, spec: SourceSpec) -> int | None:
    """Which of the two, 0 or 1, is the start or all of the other. None if they differ."""
    for a, b in itertools.zip_longest(text_blocks(first, spec), text_blocks(second, spec), fillvalue=b""):
        if a != b:
            return 1 if a.startswith(b) else 0 if b.startswith(a) else None
    return 1
