"""The text of a first recipe, and the sets that suit what was surveyed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import yaml

from shardmill.base.display import printable
from shardmill.layouts import LAYOUTS, SUGGESTED
from shardmill.layouts.suggesting import Keys
from shardmill.recipe.schema import SCHEMA_FILE
from shardmill.recipe.source import SourceSpec
from shardmill.tools.init.crawls import Crawl
from shardmill.tools.init.files import unused
from shardmill.tools.init.flags import SET_KEYS
from shardmill.tools.init.survey import Survey


def candidates(surveys: dict[str, Survey], layout: str | None) -> Iterator[Keys]:
    """The later ones ask less of the data, down to what a single short document can fill."""
    has_chat = any(survey.kind == "chat" for survey in surveys.values())
    for name in [layout] if layout else SUGGESTED[has_chat]:
        for keys in LAYOUTS[name].suggest(surveys):
            yield {"layout": (name, LAYOUTS[name].summary), **keys}


COMMENT_COLUMN = 30
ENDING = """\
# Documents that share 13 words in a row with these texts are dropped.
# held_out:
#   benchmark: ../data/test.jsonl

# Nothing is published until there is a repo here.
# publish:
#   repo: your-account/{repo}
#   license: other
"""


@dataclass(frozen=True)
class Draft:
    name: str
    tokenizer: str | int  # a path, or the size of one to train
    eos: str | None  # a guess, where the tokenizer's files name none
    paths: dict[str, list[str]]
    validation_paths: dict[str, list[str]]
    surveys: dict[str, Survey]
    guesses: list[str]  # about the files
    crawls: dict[str, Crawl]
    steps: int = 2  # how many of a crawl's filters it has

    def text(self, keys: Keys) -> str:
        shares = ", ".join(f"{name}: {1 / len(self.surveys):.3g}" for name in self.surveys)
        lines = [
            f"# yaml-language-server: $schema={SCHEMA_FILE.name}",
            "# Paths are relative to this file.",
            _line(0, "name", self.name, f"the release is out/{self.name}"),
            _line(0, "seed", 0, "decides every shuffle"),
            "\ntokenizer:",
            _line(1, "path", self.tokenizer)
            if isinstance(self.tokenizer, str)
            else _noted(
                f"  train: {{vocab_size: {self.tokenizer}}}", "the first build trains it on the cleaned text"
            ),
            *[_line(1, "eos", self.eos, "a guess: the tokenizer's files name no EOS")] * bool(self.eos),
            _noted("  # chat_template: my.jinja", "in place of the tokenizer's own"),
            "\nsources:",
            *(line for name in self.surveys for line in self._source(name)),
            "\n# A lane is one stream of tokens, made from the source of its name.\nlanes:",
            *(line for name in self.surveys for line in self._lane(name)),
            "\nsets:\n  train:",
            *(_line(2, key, value, note) for key, (value, note) in keys.items()),
            *[_line(2, "dedup", "exact", "the lanes have documents in common")] * self._lanes_overlap(),
            *[_noted(f"    # mix: {{{shares}}}", "fixed shares, in place of all of every lane")]
            * ("mix" not in keys),
        ]
        return "\n".join(lines) + "\n\n" + ENDING.format(repo=self.name.replace("_", "-"))

    def _lanes_overlap(self) -> bool:
        hashes = np.concatenate([np.unique(survey.hashes) for survey in self.surveys.values()])
        return len(np.unique(hashes)) < len(hashes)

    def _validation_of(self, name: str) -> str:
        return unused(f"{name}_validation", self.surveys)

    def decisions(self) -> Iterator[str]:
        """What the recipe answers for the user, who should look it over."""
        yield from self.guesses
        if self.eos:
            yield f"The tokenizer's files name no EOS, so the recipe takes {self.eos}."
        for name, survey in self.surveys.items():
            options = survey.job.options
            yield from survey.guesses
            if survey.in_passages:
                yield f"`{name}` is continuous text, so each passage of it counts as a document."
            if name in self.crawls:
                yield self.crawls[name].decision(name, self.steps)
            if options.kind == "text":
                yield f"`{name}` holds conversations, but is read as plain text: {_NOTES['kind']}."
            if options.templated:
                yield f"`{name}` already has the template's markers, so the recipe sets `templated`."
            if options.template == "none":
                yield f"The tokenizer has no chat template, so in `{name}` {_NOTES['template']}."
            if options.allow_tokens:
                yield f"`{name}` uses {', '.join(options.allow_tokens)}, so the recipe sets `allow_tokens`."
            if options.unsupported == "inline":
                yield f"`{name}` has {_NOTES['unsupported']}. Check the result with `inspect`."
            if not options.eos:
                yield f"Nothing separates the documents of `{name}`. Set `tokenizer.eos`, and remove `eos: false`."
            if columns := survey.spec.columns.context:
                yield f"In `{name}`, the prompt is joined by {', '.join(f'`{column}`' for column in columns)}."
            if survey.copies and name not in self.crawls:
                yield f"`{name}` has exact copies, so the recipe sets `dedup: exact`."
            if survey.validation:
                yield f"`{name}` has a validation split of its own, and the recipe takes it."
            yield from (f"  {name}: left out {fault}" for fault in survey.faults)

    def _source(self, name: str) -> Iterator[str]:
        survey, paths = self.surveys[name], self.paths[name]
        spec, about = survey.spec, "about " * survey.is_estimate
        what = "conversations" if "chat" in (survey.kind, survey.job.holds) else "texts"
        what = "passages of continuous text" if survey.in_passages else what
        yield _line(1, name, {}, f"{about}{survey.documents:,} {what}, {about}{survey.tokens:,} tokens")
        yield from _source_keys(spec, paths)
        if survey.validation:
            yield _line(1, self._validation_of(name), {})
            yield from _source_keys(survey.validation, self.validation_paths[name])

    def _lane(self, name: str) -> Iterator[str]:
        yield _line(1, name, {})
        survey = self.surveys[name]
        # Copies may lie in the part that was not read.
        dedup = "exact" if survey.copies or not survey.whole else "none"
        if crawl := self.crawls.get(name):
            yield from self._cleaning(crawl)
        else:
            yield _line(2, "dedup", dedup, "`exact` drops repeats of a document, and `near` close ones too")
        if survey.validation:
            yield _line(2, "validation", self._validation_of(name), "this source is never trained on")
        if survey.job.holds == survey.kind == "text" and not crawl:
            yield _noted("    # filters: [fineweb]", "quality rules for English web text")
        for key, value in (
            self.surveys[name].job.options.model_dump(mode="json", exclude_defaults=True).items()
        ):
            yield _line(2, key, value, "and not the `text` beside it" if value == "chat" else _NOTES[key])
        if name == next(iter(self.surveys)):
            yield _noted("    # repeat: 2", "take each document this many times")
            yield _noted("    # max_tokens: 1000000", "a cap, sampled across the source")

    def _cleaning(self, crawl: Crawl) -> Iterator[str]:
        if filters := crawl.filters(self.steps):
            yield "    filters:"
            yield _noted("      # - url: {block: blocked.txt}", "a domain on each line")
            yield from (_noted(f"      - {_inline(entry)}", note) for entry, note in filters)
        yield _line(2, "dedup", "near", "drops copies and near-copies")
        yield _noted("    redact: [email, ip]", "example values take their place")


def _inline(entry: object) -> str:
    """YAML's own writer quotes `no`, which is Norwegian."""
    text = yaml.safe_dump([entry], default_flow_style=True).strip()[1:-1]
    return text[1:-1] if isinstance(entry, dict) else text


_NOTES = {
    "document": "a document a file; `text` is one a line",
    "text": "a document a line; `document` is one a file",
    "kind": "masks need a chat template, and the `flat` or `packed` layout",
    "templated": "the text has the template's markers; replies are trained",
    "template": "each prompt is joined to its completion as it is, and the completion is trained",
    "allow_tokens": "these become ids, not characters",
    "unsupported": "turns that the template has no place for, which are written into the text",
    "where": "only these records are used",
    "eos": "the tokenizer names no EOS",
}


def _source_keys(spec: SourceSpec, paths: list[str]) -> Iterator[str]:
    yield _line(2, "path", paths[0] if len(paths) == 1 else paths)
    written = {*SET_KEYS, "field", "columns", "ignore", "max_broken"}
    for key, value in spec.model_dump(mode="json", exclude_defaults=True, include=written).items():
        yield _line(2, key, value, _NOTES.get(value, "") if key == "format" else "")


def _line(depth: int, key: str, value: object, note: str = "") -> str:
    """A mapping's entries and a list's items follow on lines of their own."""
    indent = "  " * depth
    if isinstance(value, dict) and not value and depth > 2:
        return f"{indent}{_scalar(key)}: {{}}"
    if isinstance(value, dict):
        below = [_line(depth + 1, inner, each) for inner, each in value.items()]
    elif isinstance(value, list | tuple):
        below = [f"{indent}  - {_scalar(each)}" for each in value]
    else:
        return _noted(f"{indent}{_scalar(key)}: {_scalar(value)}", note)
    return "\n".join([_noted(f"{indent}{_scalar(key)}:", note), *below])


def _noted(line: str, note: str) -> str:
    return f"{line + ' ':<{COMMENT_COLUMN}} # {printable(' '.join(note.split()))}" if note else line


def _scalar(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(
        r"(?!(true|false|null)$)([a-z_/]|\.\./|\w+://)[\w./*-]*", value, re.ASCII | re.IGNORECASE
    ):
        return value
    quoted = value.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + printable(quoted).replace("\n", "\\n") + '"'
