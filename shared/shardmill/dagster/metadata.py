"""What the UI shows beside each asset and check."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg

from shardmill.api.last_build import SourceSummary
from shardmill.api.status import Status
from shardmill.base.display import Table, bullets, listed, printable, prose, reason_bullets, table
from shardmill.base.lock import PinnedTraining
from shardmill.base.notes import PREFIX
from shardmill.layouts.report import LaneFigures, reason_tables
from shardmill.release.findings import FAULTS_SHOWN, Finding, failures, notes, shard_name
from shardmill.release.index import Counts, ShardRecord
from shardmill.release.log import Entry, Size

if TYPE_CHECKING:
    from shardmill.api import Published

ROWS_SHOWN = 20
Md = dg.MetadataValue.md
Entries = dict[str, Any]


def _present(entries: Entries) -> Entries:
    """Without the empty ones, and with users' control characters shown as escapes."""
    shown = {name: value for name, value in entries.items() if value or type(value) is int}
    return {name: printable(value) if isinstance(value, str) else value for name, value in shown.items()}


def _list(lines: Iterable[str]) -> dg.MetadataValue | None:
    return Md(text) if (text := bullets(lines)) else None


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> dg.MetadataValue | None:
    return Md(table(*Table(header, rows).without_empty_columns())) if rows else None


def _reasons(lanes: dict[str, LaneFigures]) -> Entries:
    return {each.header[0]: Md(reason_bullets(each)) for each in reason_tables(lanes, places=True)}


def lacks_preview(entries: Entries) -> bool:
    return "preview" in entries and entries["preview"].value.startswith("No preview.")


def status(text: str) -> Entries:
    return {"status": Md(prose(text or "The release is in order."))}


def source(summary: SourceSummary) -> Entries:
    listing, commits = _table(["file", "size"], summary.first), ", ".join(summary.commits)
    return _present({"files": summary.files, "size": summary.size, "commit": commits, "listing": listing})


def tokenizer(trained: PinnedTraining) -> Entries:
    sample = _table(["lane", "bytes"], [(name, size) for name, size in trained.lanes.items() if size])
    return _present({"vocabulary": trained.vocab_size, "sha256": trained.sha256, "trained on": sample})


def lane(name: str, figures: LaneFigures | None) -> Entries:
    """Of a lane that no release holds in this form."""
    if figures is None:
        return {"dagster/row_count": 0, "note": "This optional lane has no data, so its sets leave it out."}
    note = "Tokenized into the store, and not in a release yet. A set may take less of it, or repeat it."
    return _counts(name, figures) | {"note": note}


def _counts(name: str, lane: LaneFigures) -> Entries:
    sizes = {"dagster/row_count": lane.documents, "tokens": lane.tokens, "records read": lane.records}
    return sizes | _reasons({name: lane})


def released_lane(disk: Status, name: str) -> Entries:
    """The counts are those of the first of the sets that have the lane."""
    report = disk.report
    homes = {home: figures.lanes[name] for home, figures in report.sets.items() if name in figures.lanes}
    (home, lane), rows = next(iter(homes.items())), [_in_set(each) for each in homes.values()]
    by_set = [(each, homes[each].documents, *row.values()) for each, row in zip(homes, rows, strict=True)]
    return _present(
        {
            "notes": _list([*report.notices(home, name), *report.notes(home, name)]),
            "set": home,
            **_counts(name, lane),
            **rows[0],
            "by set": len(homes) > 1 and _table(["set", "documents", *rows[0]], by_set),
            "withheld": lane.withheld,
        }
    )


def _in_set(lane: LaneFigures) -> Entries:
    return {
        "trained tokens": lane.trained_tokens,
        "validation tokens": lane.validation_tokens,
        **lane.mixture(),
    }


def shard(record: ShardRecord, released: bool) -> Entries:
    total, targets = sum(record.counts, Counts()), "trained" if record.split == "train" else "scored"
    lanes = [(lane, c.documents, c.tokens, c.trained_tokens) for lane, c in record.by_lane.items()]
    note = "" if released else f"Shard {shard_name(record.index)} is in the store, and not in a release yet."
    return _present(
        {
            "dagster/row_count": total.documents,
            "tokens": total.tokens,
            f"{targets} tokens": total.trained_tokens,
            "split": record.split,
            "file": record.files["ids"],
            "lanes": _table(["lane", "documents", "tokens", targets], lanes),
            "note": note,
        }
    )


def release(disk: Status, name: str) -> Entries:
    assert disk.released
    report, figures, log = disk.report, disk.report.sets[name], disk.log
    sample = "This is a sample. SHARDMILL_PROFILE=full builds it from the real sources."
    return _present(
        {
            "notes": _list([*report.notices(name), *report.notes(name)]),
            "dagster/row_count": figures.total("documents"),
            "tokens": figures.total("tokens"),
            "trained tokens": figures.total("trained_tokens"),
            "validation tokens": figures.total("validation_tokens"),
            "shards": figures.shards,
            "folder": os.path.relpath(disk.released.folder / (report.index.sets[name].spec.folder or "")),
            "lanes": _table(*figures.kept()),
            **_reasons(figures.lanes),
            "changes": _list(why.removeprefix(PREFIX) for entry in log[:1] for why in entry.why),
            "added and taken away": len(log) > 1 and _differences(_sizes(log[1], name), _sizes(log[0], name)),
            "history": _history(log, name),
            "sample": report.index.sample and sample,
        }
    )


def _sizes(entry: Entry, name: str) -> dict[str, Size]:
    """Of one set's lanes."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): size for key, size in entry.lanes.items() if key.startswith(prefix)}


def _differences(before: dict[str, Size], now: dict[str, Size]) -> dg.MetadataValue | None:
    rows = []
    for name in {**now, **before}:
        old, new = before.get(name, Size()), now.get(name, Size())
        rows.append(
            (name, f"{new.documents - old.documents:+,}", f"{new.tokens - old.tokens:+,}", new.documents)
        )
    return _table(["lane", "documents", "tokens", "documents now"], rows)


def _history(log: Sequence[Entry], name: str) -> dg.MetadataValue | None:
    counts, rows = [sum(size.documents for size in _sizes(entry, name).values()) for entry in log], []
    for entry, count, before in zip(log[:ROWS_SHOWN], counts, [*counts[1:], 0], strict=False):
        digest = entry.digest[:12] + ("" if entry.kept else " (not kept)")
        why = listed([line.removeprefix(PREFIX).replace("`", "") for line in entry.why], 1)
        rows.append(
            (digest, f"{entry.time[:10]} {entry.time[11:16]} UTC", f"{count:,} ({count - before:+,})", why)
        )
    return _table(["release", "when", "documents", "why"], rows)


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


def check_result(key: dg.AssetCheckKey, findings: Sequence[Finding], advice: str) -> dg.AssetCheckResult:
    own = [finding for finding in findings if finding.check == key.name]
    faults, noted = [str(each) for each in failures(own)], [str(each) for each in notes(own)]
    said = f"{listed(faults, FAULTS_SHOWN)}. {advice}" if faults else noted and PREFIX + listed(noted, 3)
    return dg.AssetCheckResult(
        asset_key=key.asset_key,
        check_name=key.name,
        passed=not faults,
        description=printable(said.replace("`", "").strip()) if said else None,
        metadata=_present({"failures": _list(faults[:ROWS_SHOWN]), "notes": _list(noted[:ROWS_SHOWN])}),
    )
