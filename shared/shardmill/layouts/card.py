"""The dataset card, and a set's table by lane. Every figure comes from the index."""

import hashlib

import yaml

from shardmill.base.display import plain, reasons, table
from shardmill.layouts import layout_of
from shardmill.release.index import Index, SetRecord

SAMPLE = (
    "**This is a sample.** It shows the formats on a little made-up data, and is of no use for training. "
    "Set `SHARDMILL_PROFILE=full` to build the same assets from the real upstreams, or write a recipe for "
    "your own files."
)
SHORT = 200  # characters of a sentence on a set's figures, which is repeated where it applies


def card(index: Index) -> str:
    sections = [
        _metadata(index),
        f"# {plain(index.name)}",
        f"> {SAMPLE}" if index.sample else "",
        f"> **This is a rehearsal**, at {index.scale:g} of the recipe's size." if index.scale != 1 else "",
        *(f"> **Warning.** {plain(notice)}" for notice in index.notices()),
        *(plain(paragraph) for paragraph in index.description.split("\n\n")),
        _overview(index),
        *_sets(index),
        *_sources(index),
        *_held_out(index),
        "## Verifying",
        "`sha256sum -c MANIFEST.sha256` confirms the files. `shardmill verify .` also recounts the tokens, "
        "shares and masks, and `shardmill fetch <repo or URL>` downloads a published release and does both. "
        "`shardmill.json` lists every shard, and `shardmill.lock` pins the inputs.",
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


def _overview(index: Index) -> str:
    tokenizer = index.tokenizer
    commit = f" at commit {plain(tokenizer.revision)}" if tokenizer.revision else ""
    special = ", ".join(f"{plain(name.upper())} {number}" for name, number in tokenizer.special.items())
    return (
        f"Pre-tokenized training shards, built by Shardmill. The tokenizer ({plain(tokenizer.name)}{commit}) is "
        f"in `tokenizer/`. Every id is below {tokenizer.vocab_size:,}. Special ids: {special or 'none'}."
    )


def _sets(index: Index) -> list[str]:
    """A layout's format is explained once, in the first set that has it."""
    sections, first = list[str](), dict[str, str]()
    for name, record in index.sets.items():
        described = layout_of(record).describe(index, record)
        explained = [text for text in described if len(text) > SHORT and not text.startswith("|")]
        homes = dict.fromkeys(first[text] for text in explained if first.setdefault(text, name) != name)
        sections += [
            f"## {plain(name)}",
            *(text for text in described if first.get(text, name) == name),
            *(f"Its files have the same format as those of {plain(home)}, above." for home in homes),
            *_accounts(record),
        ]
    return sections


def _accounts(record: SetRecord) -> list[str]:
    accounts = [
        (name, a.records, a.repeated, a.documents, reasons(a.dropped), reasons(a.cut), reasons(a.flagged))
        for name, lane in record.lanes.items()
        for a in [lane.account]
    ]
    header = [
        "Lane",
        "Records read",
        "Repeats",
        "Documents kept",
        "Documents dropped",
        "Tokens cut",
        "Flagged",
    ]
    shown = [at for at in range(len(header)) if any(row[at] for row in accounts)]
    withheld = [
        (name, lane.account.written, lane.withheld) for name, lane in record.lanes.items() if lane.withheld
    ]
    return [
        "### Kept and dropped",
        table([header[at] for at in shown], [[row[at] for at in shown] for row in accounts]),
        "### Withheld lanes" if withheld else "",
        "These lanes were built and counted. Their files are never published." if withheld else "",
        table(["Lane", "Tokens", "Reason"], withheld) if withheld else "",
    ]


def _sources(index: Index) -> list[str]:
    rows = []
    for name, source in index.sources.items():
        lanes = {lane: None for s in index.sets.values() for lane, r in s.lanes.items() if name in r.sources}
        origin = ", ".join(filter(None, [source.origin, source.config, source.split]))
        commits = " ".join(revision[:12] for revision in source.revisions)
        rows.append((name, ", ".join(lanes), origin, commits, source.files, source.license or "not stated"))
    header = ["Source", "Lanes", "From", "Commits", "Files", "Terms"]
    return [
        "## Sources",
        "Each lane stays under the terms of its sources.",
        table(header, rows),
        *map(plain, index.notes_on()),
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
    header = ["Name", "From", "Texts", "Shared run of words", "Matching documents are"]
    return ["## Held-out texts", table(header, rows)] if rows else []


HEADER = ("lane", "documents", "tokens", "trained", "requested", "achieved", "epochs", "dropped", "notes")


def lane_rows(record: SetRecord) -> list[tuple[object, ...]]:
    totals, shares = record.totals(), layout_of(record).shares(record)
    rows: list[tuple[object, ...]] = []
    for name, lane in record.lanes.items():
        account, share = lane.account, shares.get(name, {})
        notes = [
            f"link to {lane.link}" if lane.link else "",
            "withheld" if lane.withheld else "",
            f"tokens cut: {reasons(account.cut)}" if account.cut else "",
            f"flagged: {reasons(account.flagged)}" if account.flagged else "",
        ]
        rows.append(
            (
                name,
                account.documents,
                account.written,
                "" if lane.absent else totals[name].trained_tokens,
                *(f"{share[key]:.2%}" if key in share else "" for key in ("requested", "achieved")),
                f"{share['epochs']:,.2f}" if "epochs" in share else "",
                reasons(lane.funnel.by_filter(account.dropped)),
                "; ".join(filter(None, notes)),
            )
        )
    return rows
