"""How a first recipe cleans a crawl: FineWeb's steps, for the language that its pages are in."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from shardmill.base.display import listed
from shardmill.base.store import Store
from shardmill.filters.scripts import UNSPACED_LANGUAGES
from shardmill.filters.stop_words import STOP_WORDS
from shardmill.filters.texts import Texts
from shardmill.recipe.filters import Language
from shardmill.recipe.source import Reading
from shardmill.sources.files import InputFile
from shardmill.sources.formats import is_cheap_to_cut
from shardmill.sources.pieces import cut_file, read_piece

PIECES, PAGES = 6, 300  # of the sample
LEAST_SHARE = 0.3  # of the pages, for a language beside the commonest
LEAST_CHARACTERS = 200
_T = TypeVar("_T")


@dataclass(frozen=True)
class Crawl:
    shares: dict[str, float]  # of the sampled pages, by language, the commonest first

    @property
    def languages(self) -> list[str]:
        return [code for at, code in enumerate(self.shares) if not at or self.shares[code] >= LEAST_SHARE]

    @property
    def suits_fineweb(self) -> bool:
        """Its rules count words by spaces, and look for stop words."""
        return all(code in STOP_WORDS and code not in UNSPACED_LANGUAGES for code in self.languages)

    def filters(self, steps: int) -> list[tuple[Any, str]]:
        """The first `steps` of the two, each with its comment."""
        quality = (
            ("fineweb", "FineWeb's quality rules")
            if self.suits_fineweb
            else ({"length": {"min_chars": LEAST_CHARACTERS}}, "`fineweb` does not suit this language")
        )
        return [({"language": self.languages}, f"found: {self._found}"), quality][:steps]

    def decision(self, name: str, steps: int) -> str:
        kept = f"keeps the pages in {' and '.join(self.languages)}, " * bool(steps)
        rules = "applies FineWeb's quality rules, " if self.suits_fineweb else "drops very short ones, "
        unfit = " It has no quality filter, since too few pages would pass one." * (steps < 2)
        return (
            f"`{name}` is a crawl ({self._found}). The recipe {kept}{rules * (steps == 2)}drops near-duplicates, and "
            f"masks e-mail and IP addresses.{unfit}"
        )

    @property
    def _found(self) -> str:
        return listed([f"{code} {share:.0%}" for code, share in self.shares.items()], 4)


def crawl_in(files: list[InputFile], reading: Reading, store: Store) -> Crawl | None:
    """None unless the files are WARC or WET. A crawler takes one site after another, so the sample is spread."""
    if not any(span.format.startswith("warc") for span in cut_file(files[0], reading, store)[:1]):
        return None
    from shardmill.filters.rules import language

    at_hand = [files[0], *(file for file in files[1:] if is_cheap_to_cut(file.name))]
    pieces = _spread([(file, span) for file in _spread(at_hand) for span in cut_file(file, reading, store)])
    texts = []
    for file, span in pieces:
        own = list(
            itertools.islice(_texts(read_piece(file, span, store).records()), 4 * PAGES // len(pieces))
        )
        texts += _spread(own, PAGES // len(pieces))
    texts = [text for text in texts if len(text) >= LEAST_CHARACTERS] or texts
    # The model's names for dialects are not what a recipe would ask for.
    main = {near: code for code, nears in language.NEIGHBOURS.items() for near in nears}
    labels = language.measure(Texts(texts), Language(keep=("en",)))["label"].tolist()
    counts = Counter(code if code in language.NEIGHBOURS else main.get(code, code) for code in labels)
    return Crawl({code: count / len(texts) for code, count in counts.most_common()}) if texts else None


def _texts(records: Iterator[tuple[int, Any]]) -> Iterator[str]:
    return (record["text"] for _, record in records if isinstance(record, dict) and record.get("text"))


def _spread(items: list[_T], most: int = PIECES) -> list[_T]:
    count = min(most, len(items))
    return [items[at * len(items) // count] for at in range(count)]
