"""What the UI shows beside each asset and check."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg

from shardmill.api.history import LastBuild, SourceSummary
from shardmill.base.display import listed, plain, printable, reasons, table
from shardmill.base.lock import PinnedTraining
from shardmill.base.notes import PREFIX
from shardmill.lanes.account import LaneAccount
from shardmill.layouts import layout_of
from shardmill.release.findings import Finding, shard_name
from shardmill.release.history import Entry, Size
from shardmill.release.index import Counts, Index, SetRecord, ShardRecord
from shardmill.tools.inspect.samples import preview_markdown

if TYPE_CHECKING:
    from shardmill.tools.publish import Published

ROWS_SHOWN = 20
FAULTS_SHOWN = 3
Md = dg.MetadataValue.md
Entries = dict[str, Any]


def prose(text: str) -> str:
    """A message as Markdown. What it quotes in backticks is code, and the rest is text."""
    quoted = re.findall(r"`[^`\n]+`", text)
    parts = re.split(r"`[^`\n]+`", text)
    escaped = [re.sub(r"\S(.*\S)?", lambda words: plain(words[0]), part, flags=re.DOTALL) for part in parts]
    return "".join(a + printable(b) for a, b in zip(escaped, [*quoted, ""], strict=True)).replace("\n", " ")


def _present(entries: Entries) -> Entries:
    """Without the empty ones, and with users' control characters shown as escapes."""
    shown = {name: value for name, value in entries.items() if value or type(value) is int}
    return {name: printable(value) if isinstance(value, str) else value for name, value in shown.items()}


def _list(lines: Iterable[str]) -> dg.MetadataValue | None:
    text = "\n".join(f"- {prose(line)}" for line in lines)
    return Md(text) if text else None


def _table(rows: Sequence[Entries]) -> dg.MetadataValue | None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    cells = [[row.get(name, "") for name in names] for row in rows]
    return Md(table([name.removesuffix(" tokens").capitalize() for name in names], cells)) if rows else None


def _notes(index: Index, record: SetRecord) -> list[str]:
    """Those that concern the set, and its own lanes and sources."""
    return [*index.notices(record), *index.notes_on(record)]


def lacks_preview(entries: Entries) -> bool:
    return "preview" in entries and entries["preview"].value.startswith("No preview.")


def status(text: str) -> Entries:
    return {"status": Md(prose(text or "The release is in order."))}


def source(summary: SourceSummary) -> Entries:
    listing = summary.first and Md(table(["File", "Size"], summary.first))
    commits = ", ".join(summary.commits)
    return _present({"files": summary.files, "size": summary.size, "commit": commits, "listing": listing})


def tokenizer(trained: PinnedTraining) -> Entries:
    sample = Md(table(["Lane", "Bytes"], [(name, size) for name, size in trained.lanes.items() if size]))
    return {"vocabulary": trained.vocab_size, "sha256": trained.sha256, "sample": sample}


def lane(account: LaneAccount | None) -> Entries:
    """Of a lane that no release holds in this form."""
    if account is None:
        return {"dagster/row_count": 0, "note": "This optional lane has no data, so its sets leave it out."}
    note = "Tokenized into the store, and not in a release yet. A set may take less of it, or repeat it."
    return _present(_account(account) | {"note": note})


def lane_figures(released: LastBuild, homes: Sequence[SetRecord], name: str) -> Entries:
    """The counts are those of the first of the sets that have the lane."""
    entry, rows = homes[0].lanes[name], [{"set": home.name} | _lane_rows(home)[name] for home in homes]
    return _present(
        {
            "notes": _list(_notes(released.index, homes[0].but(name="", lanes={name: entry}))),
            **{key: value for key, value in rows[0].items() if key != "documents"},
            **_account(entry.account),
            "by set": len(homes) > 1 and _table(rows),
            "withheld": entry.withheld,
        }
    )


def released_lane(released: LastBuild, homes: Sequence[SetRecord], name: str) -> Entries:
    preview = preview_markdown(released.folder, homes[0].name, lane=name)
    return lane_figures(released, homes, name) | {"preview": Md(preview)}


def _lane_rows(record: SetRecord) -> dict[str, Entries]:
    train, validation, shares = (
        record.totals("train"),
        record.totals("validation"),
        layout_of(record).shares(record),
    )
    formats = {"requested": ("requested", ".2%"), "achieved": ("share", ".2%"), "epochs": ("epochs", ",.2f")}
    return {
        name: {
            "documents": entry.account.documents,
            "tokens": entry.account.written,
            "trained tokens": train[name].trained_tokens,
            "validation tokens": validation[name].tokens,
            **{label: format(share[key], spec) for key, (label, spec) in formats.items() if key in share},
        }
        for name, entry in record.lanes.items()
        for share in [shares.get(name, {})]
    }


def _account(account: LaneAccount) -> Entries:
    examples = [(example.where, example.reason) for example in account.examples[:ROWS_SHOWN]]
    return {
        "dagster/row_count": account.documents,
        "tokens": account.written,
        "records read": account.records,
        "dropped": reasons(account.dropped),
        "tokens cut": reasons(account.cut),
        "flagged": reasons(account.flagged),
        "first dropped records": examples and Md(table(["Where", "Reason"], examples)),
    }


def shard(released: LastBuild | None, name: str, record: ShardRecord, preview: bool) -> Entries:
    """`released` is None unless the release has this very shard."""
    total, counted = sum(record.counts, Counts()), "trained" if record.split == "train" else "scored"
    lanes = [(lane, c.documents, c.tokens, c.trained_tokens) for lane, c in record.by_lane.items()]
    text = released and preview and preview_markdown(released.folder, name, shard=record.index, count=1)
    return _present(
        {
            "dagster/row_count": total.documents,
            "tokens": total.tokens,
            f"{counted} tokens": total.trained_tokens,
            "split": record.split,
            "file": record.files["ids"],
            "lanes": Md(table(["Lane", "Documents", "Tokens", counted.capitalize()], lanes)),
            "preview": text and Md(text),
            "note": not released
            and f"Shard {shard_name(record.index)} is in the store, and not in a release yet.",
        }
    )


def release(released: LastBuild, name: str, log: Sequence[Entry]) -> Entries:
    index, record = released.index, released.index.sets[name]
    rows = [{"lane": lane} | row for lane, row in _lane_rows(record).items()]
    dropped = {
        lane: reasons(each.funnel.by_filter(each.account.dropped)) for lane, each in record.lanes.items()
    }
    return _present(
        {
            "notes": _list(_notes(index, record)),
            "dagster/row_count": sum(row["documents"] for row in rows),
            **{
                key: sum(row[key] for row in rows)
                for key in ("tokens", "trained tokens", "validation tokens")
            },
            "shards": len(record.shards),
            "folder": os.path.relpath(released.folder / (record.spec.folder or "")),
            "lanes": _table(rows),
            "dropped": _list(f"`{lane}`: {text}" for lane, text in dropped.items() if text),
            "withheld": ", ".join(lane for lane, each in record.lanes.items() if each.withheld),
            "changes": _list(why.removeprefix(PREFIX) for entry in log[:1] for why in entry.why),
            "added and taken away": len(log) > 1 and _table(_differences(log[1], log[0], name)),
            "history": _table(list(_history(log, name))),
            "sample": index.sample
            and "This is a sample. SHARDMILL_PROFILE=full builds from the real upstreams.",
            "preview": Md(preview_markdown(released.folder, name)),
        }
    )


def _differences(before: Entry, now: Entry, name: str) -> list[Entries]:
    return [
        {
            "lane": key.removeprefix(f"{name}/"),
            "documents": f"{new.documents - old.documents:+,}",
            "tokens": f"{new.tokens - old.tokens:+,}",
            "documents now": new.documents,
        }
        for key in {**now.lanes, **before.lanes}
        for old, new in [(before.lanes.get(key, Size()), now.lanes.get(key, Size()))]
        if key.startswith(f"{name}/")
    ]


def _history(log: Sequence[Entry], name: str) -> Iterator[Entries]:
    counts = [sum(size.documents for key, size in e.lanes.items() if key.startswith(f"{name}/")) for e in log]
    for entry, count, before in zip(log[:ROWS_SHOWN], counts, [*counts[1:], 0], strict=False):
        why = [line.removeprefix(PREFIX).replace("`", "") for line in entry.why]
        yield {
            "release": entry.digest[:12] + ("" if entry.kept else " (not kept)"),
            "when": f"{entry.time[:10]} {entry.time[11:16]} UTC",
            "documents": f"{count:,} ({count - before:+,})",
            "why": " ".join(why[:1]) + (f" And {len(why) - 1:,} more." if why[1:] else ""),
        }


def published(done: "Published") -> Entries:
    urls = {
        "repo" if each.name == done.repo else "url": dg.MetadataValue.url(each.url)
        for each in done.destinations
    }
    return _present(
        {
            "notes": _list(done.notices),
            **urls,
            "commit": done.commit,
            "files uploaded": sum(len(each.uploaded) for each in done.destinations),
            "files deleted": sum(len(each.deleted) for each in done.destinations),
            "bytes uploaded": sum(each.bytes for each in done.destinations),
        }
    )


def faults_text(findings: Iterable[Finding]) -> str:
    """One fault often fails several checks, and one file several ways. Each file is named once."""
    by_file = defaultdict[str, list[Finding]](list)
    for finding in findings:
        if not finding.is_note:
            by_file[finding.file].append(finding)
    lines = [f"{same[0]} [{', '.join(dict.fromkeys(f.check for f in same))}]" for same in by_file.values()]
    return listed(lines, FAULTS_SHOWN)


def check_result(key: dg.AssetCheckKey, findings: Sequence[Finding], advice: str) -> dg.AssetCheckResult:
    own = [finding for finding in findings if finding.check == key.name]
    failures, notes = ([str(f) for f in own if f.is_note is note] for note in (False, True))
    said = (
        f"{listed(failures, FAULTS_SHOWN)}. {advice}" if failures else notes and f"Note: {listed(notes, 3)}"
    )
    return dg.AssetCheckResult(
        asset_key=key.asset_key,
        check_name=key.name,
        passed=not failures,
        description=printable(said.replace("`", "").strip()) if said else None,
        metadata=_present({"failures": _list(failures[:ROWS_SHOWN]), "notes": _list(notes[:ROWS_SHOWN])}),
    )
