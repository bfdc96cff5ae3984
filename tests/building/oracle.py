"""Decodes a release made with the byte tokenizer and ChatML, and judges it. It imports nothing of the engine.

A document is bytes: a text ends in \\x00 for EOS, and a turn lies between \\x01 and \\x02.
"""

import io
import json
import re
import zipfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

SPAN = np.dtype("<u8,<u4,<u2,<u2,<u4,<u4,<u4")  # start, length, lane, flags, file, piece, row


def as_bytes(ids):
    return (ids % 256).astype("u1").tobytes()


def tokens_of(record, width=None):
    """What a shard must hold of a text or a list of turns. In rows of `width`, a long conversation is cut."""
    if isinstance(record, str):
        return record.encode() + b"\0"
    turns = [f"\1{('user', 'assistant')[at % 2]}\n{text}\2\n".encode() for at, text in enumerate(record)]
    if not width or len(b"".join(turns)) <= width:
        return b"".join(turns)
    cuts = (b"".join(turns[:stop])[:-1] for stop in range(len(turns), 0, -2))
    return next((cut for cut in cuts if len(cut) <= width), None)


def trained_part(document):
    return document.removesuffix(b"\n")


@dataclass
class Decoded:
    """One set. `train` and `validation` list each lane's whole documents."""

    train: dict = field(default_factory=lambda: defaultdict(list))
    validation: dict = field(default_factory=lambda: defaultdict(list))
    begun: dict = field(default_factory=lambda: defaultdict(list))  # documents whose end no shard holds
    shards: dict = field(default_factory=dict)  # training shards' tokens, by index
    tokens: Counter = field(default_factory=Counter)


def record_of(release, name):
    return json.loads((release / "shardmill.json").read_text())["sets"][name]


def decode(release, name):
    found, streams, text_spans = Decoded(), defaultdict(bytes), defaultdict(list)
    for shard in record_of(release, name)["shards"]:
        path, split = release / shard["files"]["ids"], shard["split"]
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                data = as_bytes(arrays["ids"])
            tokens = _decode_packed(release, shard, data, found, text_spans)
        else:
            ids = np.load(path) if path.suffix == ".npy" else np.fromfile(path, "<u4")
            data = as_bytes(ids.ravel()[shard["start"] :][: shard["slots"]])
            streams[shard["lanes"][0], split] += data
            tokens = Counter({shard["lanes"][0]: len(data)})
        assert [tokens[lane] for lane in shard["lanes"]] == [each["tokens"] for each in shard["counts"]]
        found.tokens += tokens
        if split == "train":
            found.shards[shard["index"]] = data
    for (lane, split), data in streams.items():
        if data.startswith(b"\1"):  # the model's conversations open with a `#`
            documents = [b"\1user\n#" + rest for rest in data.split(b"\1user\n#")[1:]]
        else:
            *documents, rest = data.split(b"\0")
            documents = [text + b"\0" for text in documents]
            found.begun[lane] += [rest] * bool(rest)
        getattr(found, split)[lane] = documents
    for (lane, split, *place), parts in text_spans.items():
        texts = _stitched(parts)
        assert texts, f"the spans of {lane} at {place} are not parts of one text: {parts}"
        for text in texts:
            (getattr(found, split) if text.endswith(b"\0") else found.begun)[lane].append(text)
    return found


def _decode_packed(release, shard, data, found, text_spans):
    tokens = Counter()
    spans = np.fromfile(release / shard["files"]["documents"], SPAN).tolist()
    for start, length, number, flags, *place in spans:
        lane, text = shard["lanes"][number], data[start : start + length]
        tokens[lane] += length
        if text.startswith(b"\1"):
            getattr(found, shard["split"])[lane].append(text)
        else:
            text_spans[lane, shard["split"], *place].append((text, flags & 1))
    return tokens


def _stitched(parts, texts=()):
    """One record's copies. Those of two epochs may be open at once, so each way to go on is tried."""
    if not all(max(texts, key=len).startswith(text) for text in texts):
        return None
    if not parts:
        return texts
    (part, continues), *rest = parts
    ways = [(*texts[:at], text + part, *texts[at + 1 :]) for at, text in enumerate(texts) if text[-1]]
    return next(
        filter(None, (_stitched(rest, way) for way in (ways if continues else [(*texts, part)]))), None
    )


def judge(release, recipe, name, files, removed, suspended, refreshed=False):
    """`files` has, for each lane of the set, the records of each of its files. Returns the set, decoded.

    The `removed` documents must be absent. The `suspended` ones, which validation may wait for, may be.
    The validation split of a set that was `refreshed` may have lost documents.
    """
    records = {lane: sum(map(len, own)) for lane, own in files.items()}
    files = {
        lane: [[each for each in file if tokens_of(each) not in removed] for file in own]
        for lane, own in files.items()
    }
    spec, record = recipe["sets"][name], record_of(release, name)
    found, layout = decode(release, name), spec["layout"]
    width = spec["seq_len"] if layout == "packed" else None
    options = {lane: recipe["lanes"][recipe["lanes"][lane].get("link", lane)] for lane in files}
    pools = {
        lane: Counter(filter(None, (tokens_of(each, width) for file in own for each in file)))
        for lane, own in files.items()
        if own
    }
    assert list(record["lanes"]) == list(pools)
    held = {trained_part(each) for documents in found.validation.values() for each in documents}
    due = {}
    for lane, pool in pools.items():
        assert not Counter(found.validation[lane]) - pool, f"{lane} has validation that its files lack"
        assert all(any(each.startswith(text) for each in pool) for text in found.begun[lane])
        leaked = held.intersection(map(trained_part, found.train[lane]))
        assert not leaked, f"{lane} trains on validation: {leaked}"
        once = "dedup" in spec or "dedup" in options[lane]
        due[lane] = Counter({d: 1 if once else n for d, n in pool.items() if trained_part(d) not in held})
        epochs = spec.get("max_epochs", 1)
        extra = Counter(found.train[lane]) - Counter({d: n * epochs for d, n in due[lane].items()})
        assert not extra, f"{lane} trains on too many of {extra}"
        if once and epochs == 1:
            others = pools if "dedup" in spec else [lane]
            trained = [trained_part(each) for other in others for each in found.train[other]]
            assert len(trained) == len(set(trained)), f"{lane} has a duplicate"
        assert found.tokens[lane] <= options[lane].get("max_tokens", np.inf) * epochs
    needed = {lane: Counter({d: n for d, n in due[lane].items() if d not in suspended}) for lane in pools}
    lacking = {lane: _lacking(found, lane, needed[lane], spec, options[lane]) for lane in pools}
    sizes = {lane: sum(len(tokens_of(each)) for file in files[lane] for each in file) for lane in pools}
    capped = {lane for lane in pools if sizes[lane] > options[lane].get("max_tokens", np.inf)}
    RULES[layout](found, spec, files, {lane: lacking[lane] for lane in pools if lane not in capped}, capped)
    for lane in () if refreshed else found.tokens:
        assert sum(map(len, found.validation[lane])) >= spec.get("val_tokens", 0)
    wanted = spec.get("val_documents") or spec.get("val_tokens")
    assert any(found.validation.values()) == bool(wanted) or (refreshed and wanted)
    for lane in capped if layout != "packed" else ():
        # What the lane lacks would not fit, even if every copy of another document counted against the cap.
        lost = sum(len(d) * n for d, n in (pools[lane] - lacking[lane]).items()) + 2 * spec.get("seq_len", 0)
        assert not lacking[lane] or lost + 3 * max(map(len, pools[lane])) > options[lane]["max_tokens"]
    _judge_figures(
        release / spec["folder"], record, found, due, {n: records[n] for n in pools if n not in capped}
    )
    return found


def _lacking(found, lane, due, spec, options):
    if "dedup" not in spec and "dedup" not in options:
        return due - Counter(found.train[lane])
    lanes = list(found.train) if "dedup" in spec else [lane]
    trained = {trained_part(each) for other in lanes for each in found.train[other]}
    return Counter(each for each in due if trained_part(each) not in trained)


def _judge_flat(found, spec, files, lacking, capped):
    for lane in found.tokens:
        assert not lacking.get(lane), f"{lane} lacks {lacking[lane]}"
        assert not found.begun[lane]


def _judge_rows(found, spec, files, lacking, capped):
    """Each stream loses less than a row. A document that another file has too may be there for both."""
    homes = Counter(each for own in files.values() for file in own for each in set(map(tokens_of, file)))
    begun = [text for texts in found.begun.values() for text in texts]
    lost = {each for own in lacking.values() for each in own if homes[each] == 1}
    shown = [max((len(text) for text in begun if each.startswith(text)), default=0) for each in lost]
    streams = len(lacking) * (1 + bool(spec["val_documents"]))
    assert sum(map(len, lost)) - sum(shown) <= streams * (spec["seq_len"] - 1), f"lacks {lost}"
    assert sum(map(len, found.validation.values())) <= spec["val_documents"]


def _judge_packed(found, spec, files, lacking, capped):
    """Under the set's `dedup`, the copy that stays may be one that its own lane does not need."""
    homes = Counter(each for own in lacking.values() for each in own if "dedup" in spec)
    left = [[each for each in own if homes[each] < 2] for own in lacking.values()]
    assert "mix" in spec or not any(lacking.values()), f"a set with no mix lacks {lacking}"
    assert capped or "rows" in spec or not all(left), "the set ends, though no lane has run out"


RULES = {"flat": _judge_flat, "rows": _judge_rows, "packed": _judge_packed}


def _judge_figures(folder, record, found, due, uncapped):
    layout = record["spec"]["layout"]
    for lane, entry in record["lanes"].items():
        account = entry["account"]
        documents = sum(len(each[lane]) for each in (found.train, found.validation, found.begun))
        assert account["documents"] == documents
        assert account["tokens"] - sum(account["cut"].values()) == found.tokens[lane]
        if lane in uncapped and layout != "packed":
            assert account["records"] == uncapped[lane]
    if layout == "flat":
        assert json.loads((folder / "manifest.json").read_text())["tokens"] == found.tokens
    elif layout == "packed":
        meta = json.loads((folder / "meta.json").read_text())
        assert meta["tokens"] + meta["validation"]["tokens"] == found.tokens.total()
        for lane in uncapped:  # an estimate, unless the lane was read to its end
            epochs = (len(found.train[lane]) + len(found.begun[lane])) / due[lane].total()
            assert epochs / 2 <= meta["epochs"][lane] <= epochs * 2, (lane, epochs, meta["epochs"])


def marks_in(files):
    """The marks, such as `<12>`, in any of the files' bytes: as text, as ids of 2 or 4 bytes, or zipped."""
    found = set()
    for data in files.values():
        if data.startswith(b"PK\3\4"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                found |= marks_in({name: archive.read(name) for name in archive.namelist()})
        found.update(re.findall(rb"<\d+>", data.replace(b"\0", b"")))
    return found
