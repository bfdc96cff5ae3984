"""Stored work is reused for as long as its version stands, so output must not change under one.

If a fingerprint here changes on purpose, raise the version that docs/architecture.md names, then update both.
"""

from shardmill.lanes.job import TOKENS_VERSION
from shardmill.layouts.flat.files import VERSION as FLAT
from shardmill.layouts.packed.files import VERSION as PACKED
from shardmill.layouts.rows.files import VERSION as ROWS
from shardmill.sources.pieces import READING_VERSION
from tests.support import chats, texts

KNOWN = {
    "versions": [2, 5, 2, 1, 2],
    "flat": ["af710ede", "69a806c6", "b62ced07", "5e57154b"],
    "packed": ["f99dfa74"],
    "rows": ["7c5ee790"],
}


def test_output_is_what_these_versions_have_always_given(project):
    sources = {"web": project.jsonl("web.jsonl", texts(300)), "talk": project.jsonl("talk.jsonl", chats(200))}
    sets = {
        "flat": {"layout": "flat", "val_tokens": 100, "val_from": "tail", "mix": {"web": 0.5, "talk": 0.5}},
        "packed": {
            "layout": "packed",
            "folder": "p",
            "seq_len": 256,
            "rows": 50,
            "mix": {"web": 0.3, "talk": 0.7},
        },
        "rows": {"layout": "rows", "folder": "r", "seq_len": 64, "short_rows": 0.1, "lanes": ["web"]},
    }
    project.recipe(sources, sets=sets)
    index = project.build().index
    found = {name: [shard.fingerprint[:8] for shard in record.shards] for name, record in index.sets.items()}
    assert {"versions": [READING_VERSION, TOKENS_VERSION, FLAT, PACKED, ROWS], **found} == KNOWN
