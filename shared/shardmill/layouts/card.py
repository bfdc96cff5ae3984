"""The dataset card, for someone who has never used Shardmill. Every figure comes from the report."""

import hashlib

import yaml

from shardmill.base.display import bullets, plain, reason_bullets, table
from shardmill.layouts import layout_of
from shardmill.layouts.report import Report, SetFigures, reason_tables
from shardmill.release.index import Index

SAMPLE = (
    "**This is a sample.** It shows the formats on a little made-up data, and is of no use for training. "
    "`SHARDMILL_PROFILE=full` builds it from the real sources."
)
# Each is explained once, and only if a table of the card has it.
COLUMNS = {
    "lane": "documents that come from the same sources and were prepared in the same way",
    "records": "the lines, rows or files that were read from those sources",
    "documents": "the texts or conversations that were kept",
    "trained": "the tokens that the loss is computed on. In a conversation, those are the replies",
    "untrained": "the tokens that the model reads and need not predict, such as prompts",
    "validation": "the tokens that are kept apart from training",
    "requested": "the lane's weight, which is the share of training that it is meant to have",
    "achieved": "the share that it has",
    "epochs": "how often training goes through the lane",
}
SHORT = 200  # characters of a sentence on a set's figures, which is repeated where it applies


def card(index: Index) -> str:
    report = Report(index)
    sections = [
        _metadata(index),
        f"# {plain(index.name)}",
        f"> {SAMPLE}" if index.sample else "",
        f"> **{report.scale}**" if report.scale else "",
        *(f"> **Note.** {plain(notice)}" for notice in report.notices()),
        *(plain(paragraph) for paragraph in index.description.split("\n\n")),
        _overview(report),
        *_sets(report),
        "## Sources",
        "Each lane stays under the licence of its sources.",
        table(*report.sources()),
        *_held_out(index),
        f"## Notes from the build\n\n{bullets(report.notes())}" if report.notes() else "",
        "## Verifying",
        "`sha256sum -c MANIFEST.sha256` confirms the files. `shardmill verify .` also recounts the tokens, "
        "shares and masks, and `shardmill fetch <repo or URL>` downloads this dataset and does both. "
        "`shardmill.json` lists every shard, and `shardmill.lock` the files that they were made from.",
    ]
    text = "\n\n".join(filter(None, sections)) + "\n\n"
    return text + _last_line(text.encode())


def is_unedited(data: bytes) -> bool:
    """The manifest does not list the card, and another version may have written it, so it has its own hash."""
    text, mark, rest = data.rpartition(b"<!--")
    return mark + rest == _last_line(text).encode()


def _last_line(text: bytes) -> str:
    return f"<!-- Made from the recipe. Edit that, not this. {hashlib.sha256(text).hexdigest()[:16]} -->\n"


def _metadata(index: Index) -> str:
    fields: dict[str, object] = {"pretty_name": index.name, "license": index.license}
    if index.language:
        fields["language"] = list(index.language)
    fields |= {"tags": list(dict.fromkeys(["shardmill", "pre-tokenized", *index.tags])), "viewer": False}
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def _overview(report: Report) -> str:
    first = next(iter(report.sets))
    return (
        "Token ids for training a language model, made with Shardmill. Each set below is one dataset to train "
        "on, and is stored in parts called shards. Read them with numpy alone, as in the examples, or in "
        f'batches with `shardmill.open_set("<folder or URL>", "{first}").batches(8)`.\n\n'
        f"The tokenizer is in `tokenizer/`: {plain(report.tokenizer)}."
    )


def _sets(report: Report) -> list[str]:
    """A column, and a layout's format, are explained in the first set that has them."""
    sections, first, columns = list[str](), dict[str, str](), dict(COLUMNS)
    for name, record in report.index.sets.items():
        figures, described = report.sets[name], layout_of(record).describe(report.index, record)
        explained = [text for text in described if len(text) > SHORT and not text.startswith("|")]
        homes = dict.fromkeys(first[text] for text in explained if first.setdefault(text, name) != name)
        kept = figures.kept()
        new = [word for title in kept.header if (word := title.lstrip("=+ ")) in columns]
        sections += [
            f"## Set {plain(name)}",
            f"{figures.headline}.",
            table(*kept),
            "\n".join(f"- **{title.capitalize()}**: {columns.pop(title)}." for title in new),
            *_withheld(figures),
            *(
                f"### {each.header[0].capitalize()}\n\n{reason_bullets(each)}"
                for each in reason_tables(figures.lanes)
            ),
            "### Files",
            *(f"Its files have the same format as those of {plain(home)}, above." for home in homes),
            *(text for text in described if first.get(text, name) == name),
        ]
    return sections


def _withheld(figures: SetFigures) -> list[str]:
    return [
        f"{plain(name)} is withheld: it is counted here, but its files are not published. {plain(lane.withheld)}"
        for name, lane in figures.lanes.items()
        if lane.withheld
    ]


def _held_out(index: Index) -> list[str]:
    rows = [
        (
            name,
            held.origin,
            held.texts,
            held.words,
            "dropped" if held.action == "drop" else "kept and counted",
        )
        for name, held in index.held_out.items()
    ]
    if not rows:
        return []
    return [
        "## Held-out texts",
        "The documents were searched for these texts, such as a benchmark's, so that a model is not trained on them.",
        table(["name", "from", "texts", "words in a row that match", "matching documents are"], rows),
    ]
