"""The recipe keys that choose among a lane's documents.

A built-in filter is registered by a key of `Filter`, and measured by the module of that name in `filters/rules/`.
"""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, JsonValue, model_validator

from shardmill.base.display import nearest
from shardmill.base.models import Model
from shardmill.recipe.fields import Call, CallOrName, Strings
from shardmill.recipe.urls import Url


class FileName(NamedTuple):
    """A file that a filter reads. With `suffixes`, it may be in a Hub repo, whose only such file is the default."""

    path: str
    revision: str | None = None
    suffixes: tuple[str, ...] = ()


class Options(Model):
    """A key that starts with `min_` or `max_` is a rule: a bound on the measure that the rest of it names.

    `min` and `max` alone bound the measure that has the filter's own name.
    """

    NAMING: ClassVar[tuple[str, ...]] = ()  # the keys that only say where `needs` is

    @property
    def needs(self) -> Call | FileName | None:
        """A function or file. It is found and pinned with the recipe's inputs, and passed to the filter's module."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                hint = nearest(str(key), cls.model_fields) or f" Known: {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key `{key}`.{hint}")
        return value

    @staticmethod
    def is_rule(key: str) -> bool:
        return key.partition("_")[0] in ("min", "max")

    @property
    def rules(self) -> dict[str, float]:
        """In the order in which they are applied. `null` turns one off."""
        return {key: bound for key, bound in self if self.is_rule(key) and bound is not None}


Share = Annotated[float, Field(ge=0, le=1)] | None
Amount = Annotated[float, Field(ge=0)] | None


class GopherRepetition(Options):
    max_repeated_paragraphs: Share = Field(0.3, description="Paragraphs that repeat an earlier one.")
    max_repeated_paragraph_chars: Share = Field(0.2, description="Characters in such paragraphs.")
    max_repeated_lines: Share = Field(0.3, description="Lines that repeat an earlier one.")
    max_repeated_line_chars: Share = Field(0.2, description="Characters in such lines.")
    max_top_2gram_chars: Share = Field(0.2, description="Characters in the most frequent pair of words.")
    max_top_3gram_chars: Share = Field(0.18, description="The same, for 3 words.")
    max_top_4gram_chars: Share = Field(0.16, description="The same, for 4 words.")
    max_repeated_5gram_chars: Share = Field(0.15, description="Characters in repeated runs of 5 words.")
    max_repeated_6gram_chars: Share = Field(0.14, description="The same, for 6 words.")
    max_repeated_7gram_chars: Share = Field(0.13, description="The same, for 7 words.")
    max_repeated_8gram_chars: Share = Field(0.12, description="The same, for 8 words.")
    max_repeated_9gram_chars: Share = Field(0.11, description="The same, for 9 words.")
    max_repeated_10gram_chars: Share = Field(0.1, description="The same, for 10 words.")


class GopherQuality(Options):
    min_words: Amount = Field(50, description="Words, not counting punctuation.")
    max_words: Amount = Field(100_000, description="The same.")
    min_word_length: Amount = Field(3, description="The mean length of those words.")
    max_word_length: Amount = Field(10, description="The same.")
    max_hashes: Amount = Field(0.1, description="`#` signs for each word.")
    max_ellipses: Amount = Field(0.1, description="Ellipses for each word.")
    max_bullet_lines: Share = Field(0.9, description="Lines that start with a bullet or a hyphen.")
    max_ellipsis_lines: Share = Field(0.3, description="Lines that end with an ellipsis.")
    min_alphabetic_words: Share = Field(0.8, description="Words with a letter. Punctuation counts as words.")
    min_stop_words: Amount = Field(2, description="How many of `stop_words` occur.")
    stop_words: Strings = Field(
        (), description="Common words. Default: whichever of 62 built-in languages fits the text best."
    )


class C4Lines(Options):
    terminal_punctuation: bool = Field(True, description="Remove lines that don't end as a sentence does.")
    fewest_words: int = Field(3, ge=0, description="Remove lines with fewer words.")
    longest_word: int = Field(1000, gt=0, description="Remove lines with a word of more characters.")
    javascript: bool = Field(True, description="Remove lines that mention JavaScript.")
    policies: bool = Field(True, description="Remove lines about terms of use, privacy and cookies.")
    citations: bool = Field(True, description="Remove marks such as `[1]` and `[citation needed]`.")


class C4(Options):
    max_lorem_ipsum: Amount = Field(0, description="Lines with `lorem ipsum`.")
    max_curly_brackets: Amount = Field(0, description="Lines with a `{`.")
    min_sentences: Amount = Field(5, description="Sentences in the lines that stay.")
    lines: C4Lines = Field(
        C4Lines.model_construct(), description="Which lines are removed. A change tokenizes the lane again."
    )


class FineWebQuality(Options):
    min_punctuated_lines: Share = Field(0.12, description="Lines that end as a sentence does.")
    max_short_lines: Share = Field(0.67, description="Lines of at most `short_line` characters.")
    max_repeated_line_chars: Share = Field(
        0.01, description="Characters in lines that repeat an earlier one."
    )
    max_line_breaks: Amount = Field(0.3, description="Line breaks for each word.")
    short_line: int = Field(30, ge=0, description="The length of the longest short line.")


class FineWeb(Options):
    gopher_repetition: GopherRepetition = Field(GopherRepetition.model_construct(), description="Runs first.")
    gopher_quality: GopherQuality = Field(GopherQuality.model_construct(), description="Runs second.")
    c4: C4 = Field(C4.model_construct(), description="Runs third, without `terminal_punctuation`.")
    fineweb_quality: FineWebQuality = Field(FineWebQuality.model_construct(), description="Runs last.")

    @property
    def parts(self) -> dict[str, Options]:
        lines = self.c4.lines
        if "terminal_punctuation" not in lines.model_fields_set:
            lines = lines.but(terminal_punctuation=False)
        return dict(self) | {"c4": self.c4.but(lines=lines)}


class Language(Options):
    keep: Strings = Field(
        min_length=1,
        description="ISO 639 codes, such as `en` and `km`. py3langid judges 900 characters from across the text, so a "
        "text of a few words scores low.",
    )
    min_score: float = Field(
        0.65,
        gt=0,
        le=1,
        description="The least chance that the text is in one of them. Neighbours that the model cannot tell apart, "
        "such as `id` and `ms`, count together.",
    )


def _from_codes(value: Any) -> Any:
    codes = value.get("keep") if isinstance(value, dict) else value
    if codes is False or (isinstance(codes, list) and False in codes):
        raise ValueError('YAML reads `no` as false. Write "no" in quotes')
    return {"keep": value} if isinstance(value, str | list | tuple) else value


LanguageOrCodes = Annotated[
    Language, BeforeValidator(_from_codes, json_schema_input_type=Language | list[str] | str)
]


class Length(Options):
    min_chars: Amount = Field(None, description="Characters.")
    max_chars: Amount = Field(None, description="The same.")
    min_words: Amount = Field(None, description="Words, as white space separates them.")
    max_words: Amount = Field(None, description="The same.")

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if not self.rules:
            raise ValueError(f"give at least one of {', '.join(type(self).model_fields)}")
        return self


class Score(Options):
    NAMING = ("function", "options", "model", "revision")

    function: CallOrName | None = Field(
        None,
        description="`function(texts, **options)` returns a finite number for each text, which must not depend on the "
        "others.",
    )
    options: dict[str, JsonValue] = Field({}, description="Keyword arguments for the function.")
    model: str | None = Field(
        None,
        description="A fastText classifier: a path, `owner/repo` or `owner/repo/file`. The lock pins it. Each worker "
        "loads it, so lower `--workers` for a large one.",
    )
    revision: str | None = Field(
        None, description="Of the Hub repo. Default: the lock's, or else the latest."
    )
    label: str | None = Field(
        None, coerce_numbers_to_str=True, description="The model's label whose chance is the score."
    )
    min: FiniteFloat | None = Field(None, description="The lowest score to keep.")
    max: FiniteFloat | None = Field(None, description="The highest score to keep.")

    @model_validator(mode="before")
    @classmethod
    def _options_into_the_call(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("options") and isinstance(value.get("function"), str):
            call = {"function": value["function"], "options": value["options"]}
            return value | {"function": call, "options": {}}
        return value

    @model_validator(mode="after")
    def _one_scorer(self) -> Self:
        if bool(self.function) == bool(self.model):
            raise ValueError("give either `function` or `model`")
        if (self.function and (self.label or self.revision)) or self.options:
            raise ValueError("`label` and `revision` go with a `model`, and `options` with a function's name")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`, so nothing would be kept")
        return self

    @property
    def needs(self) -> Call | FileName:
        return self.function or FileName(str(self.model), self.revision, (".bin", ".ftz"))


class Filter(Options):
    gopher_repetition: GopherRepetition | None = Field(
        None, description="Drops texts with repeated lines and phrases (Rae et al. 2021)."
    )
    gopher_quality: GopherQuality | None = Field(
        None, description="Drops texts that are not prose (Rae et al. 2021)."
    )
    c4: C4 | None = Field(
        None,
        description="Removes boilerplate lines, and drops code and placeholders (Raffel et al. 2020, without the list "
        "of bad words and the removal of repeated spans). It is not for conversations.",
    )
    fineweb_quality: FineWebQuality | None = Field(
        None, description="Drops lists, menus and repeated lines (Penedo et al. 2024)."
    )
    fineweb: FineWeb | None = Field(
        None, description="The four above, as FineWeb ran them. Drops are counted under their own names."
    )
    language: LanguageOrCodes | None = Field(None, description="Keeps the given languages.")
    length: Length | None = Field(None, description="Bounds on characters or words.")
    url: Url | None = Field(
        None,
        description="Blocks or allows domains. It runs before all others, so a refused page is never extracted.",
    )
    score: Score | None = Field(None, description="Bounds on a function's or a fastText model's score.")
    function: CallOrName | None = Field(
        None,
        description="`function(text, **options)` returns True to keep the text, and False or a short reason to drop "
        "it. Reasons are published.",
    )

    @model_validator(mode="after")
    def _one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("each entry of the list names one filter, with its options under that name")
        return self

    @property
    def parts(self) -> dict[str, Options | Call]:
        """What runs, by name."""
        chosen = {name: value for name, value in self if value is not None and name != "url"}
        return {**self.fineweb.parts} if self.fineweb else chosen

    @property
    def needs(self) -> Call | FileName | None:
        needs = (part if isinstance(part, Call) else part.needs for part in self.parts.values())
        return next(filter(None, needs), None)


def _from_name(value: Any) -> Any:
    if callable(value) or (isinstance(value, str) and ":" in value):
        return {"function": value}
    if isinstance(value, dict) and value.keys() == {"function", "options"}:
        return {"function": value}
    if isinstance(value, dict) and len(value) == 1:
        return {name: {} if options is None else options for name, options in value.items()}
    return {value: {}} if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


FilterOrName = Annotated[Filter, BeforeValidator(_from_name, json_schema_input_type=Filter | Call | str)]
Filters = Annotated[
    tuple[FilterOrName, ...], BeforeValidator(_listed, json_schema_input_type=list[FilterOrName] | str)
]


class Near(Options):
    near: float = Field(
        0.8,
        ge=0.5,
        le=1,
        description="The Jaccard similarity of two texts' runs of five words, from which the later text is dropped.",
    )


def _dedup(value: Any) -> Any:
    if isinstance(value, dict):
        return Near.model_validate(value)
    if not isinstance(value, Near) and value not in ("exact", "near", "none"):
        raise ValueError(f"give `exact`, `near`, `none`, or a threshold as `{{near: 0.9}}`, not {value!r}")
    return value


Dedup = Annotated[Literal["exact", "near", "none"] | Near, BeforeValidator(_dedup)]


def near_threshold(dedup: Dedup) -> float | None:
    return dedup.near if isinstance(dedup, Near) else Near().near if dedup == "near" else None


Redacted = Literal["email", "ip"]
Redact = Annotated[
    tuple[Redacted, ...],
    BeforeValidator(_listed, json_schema_input_type=list[Redacted] | Redacted),
    AfterValidator(lambda kinds: tuple(sorted(set(kinds)))),
]


class Filtering(Model):
    redact: Redact = Field(
        (),
        description="Replace e-mail addresses with `email@example.com`, and public IP addresses with `192.0.2.1` or "
        "`2001:db8::1`, in every string of a record.",
    )
    filters: Filters = Field((), description="Quality, language and your own filters, run in order.")
    drop_unspaced: bool = Field(
        False, description="Let the quality filters drop text in scripts without spaces, instead of stopping."
    )
    dedup: Dedup = Field("none", description="Drop copies, or near-copies too, within the lane.")

    @property
    def filter_calls(self) -> dict[str, Call]:
        """The user's own filters, by a key that is unique in the lane."""
        needs = enumerate(each.needs for each in self.filters)
        return {f"filters.{at}": call for at, call in needs if isinstance(call, Call)}

    @property
    def filter_files(self) -> list[FileName]:
        return [each.needs for each in self.filters if isinstance(each.needs, FileName)]
