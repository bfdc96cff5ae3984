"""Everything that decides a piece's tokens, and what is stored beside them."""

from dataclasses import dataclass
from functools import cached_property

from shardmill.base.digests import digest
from shardmill.base.store import Store
from shardmill.filters.chain import VERDICTS, Chain
from shardmill.filters.derived import Derived
from shardmill.filters.near import SHINGLES, SKETCHES
from shardmill.filters.redaction import REDACTION_VERSION
from shardmill.recipe.functions import Function
from shardmill.recipe.lane import Kind, Tokenizing
from shardmill.recipe.source import Columns
from shardmill.sources.domains import UrlFilter
from shardmill.sources.pieces import READING_VERSION
from shardmill.tokenizing.files import TokenizerFiles

# Raise this when the same record and options give other tokens, so that stored pieces are not reused.
TOKENS_VERSION = 5
HASHES = "hashes-1"
# A piece's keys under all filters start with the same so many digits, under which its measures are stored.
SHARED_DIGITS = 20
NO_FILTERS = Chain()


@dataclass(frozen=True)
class Job:
    tokenizer: TokenizerFiles
    options: Tokenizing
    field: str | None
    columns: Columns
    transform: Function | None
    clean: Function | None
    holds: Kind = "text"  # what the source's records are
    filters: Chain = NO_FILTERS
    urls: tuple[UrlFilter, ...] = ()
    sketched: bool = False  # for near-duplicates
    hashed: bool = False  # for the list of removed records
    group_by: str | None = None
    split: str | None = None  # the source's
    split_at: int | None = None  # the most tokens of a conversation's part, under `long: split`
    redact: tuple[str, ...] = ()

    @property
    def kind(self) -> Kind:
        """What the lane's documents are."""
        return self.options.kind or ("chat" if self.options.templated else self.holds)

    @cached_property
    def key(self) -> str:
        # Defaults are left out, so that a new option does not change the key of work that lacks it.
        options = self.options.model_dump(
            mode="json", exclude_defaults=True, exclude={"kind", "transform", "clean"}
        )
        functions = [function and function.key for function in (self.transform, self.clean)]
        shape: list[object] = [
            self.holds,
            self.kind,
            self.field,
            self.columns.model_dump(exclude_defaults=True),
        ]
        shape += [*self.filters.rewrites.values(), self.split, self.split_at]
        shape += [REDACTION_VERSION, self.redact] if self.redact else []
        shape += [each.key for each in self.urls]
        return digest(READING_VERSION, TOKENS_VERSION, self.tokenizer.digest, options, functions, shape)

    @cached_property
    def derived(self) -> list[str]:
        """The names of what `tokenize_piece` stores beside a piece's tokens."""
        verdicts = [VERDICTS] if self.filters.steps else []
        return verdicts + [SHINGLES, SKETCHES] * self.sketched + [HASHES] * self.hashed + self.groups

    @property
    def groups(self) -> list[str]:
        """The name of the documents' hashes of the `group_by` column, if there is one."""
        return [f"groups-{digest(self.group_by)[:8]}"] if self.group_by else []

    def is_screened(self, key: str, store: Store) -> bool:
        return all(Derived(store, key, name).exists() for name in self.derived)

    def piece_key(self, piece_digest: str) -> str:
        """What filters drop is not tokenized, so they decide the key's end."""
        key = self.unfiltered_key(piece_digest)
        if not self.filters.steps:
            return key
        return key[:SHARED_DIGITS] + digest(self.filters.key, self.sketches_all)[SHARED_DIGITS:]

    def unfiltered_key(self, piece_digest: str) -> str:
        return digest(self.key, piece_digest)

    @property
    def sketches_all(self) -> bool:
        """A removed record and its near-copies must be found even among the documents that filters drop."""
        return self.sketched and self.hashed
