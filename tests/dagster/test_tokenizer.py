import hashlib

import dagster as dg

from tests.support import texts


def test_a_trained_tokenizer_is_an_asset_between_sources_and_lanes_that_a_refresh_keeps(location):
    location.edit(tokenizer={"train": {"vocab_size": 300}})
    location.reload()
    node = location.graph.get(dg.AssetKey("demo_tokenizer"))
    assert {key.path[0] for key in node.parent_keys} == {"demo_source_web", "demo_source_talk"}
    assert {key.path[0] for key in node.child_keys} == {"demo_lane_web", "demo_lane_talk"}

    assert location.materialize("demo_tokenizer").success and not location.project.out.exists()
    alone = location.shown("demo_tokenizer")
    assert alone["vocabulary"] == 300
    assert location.materialize("demo_lane_web").success
    assert location.materialize("demo_sft").success and location.not_fresh() == set()

    location.project.jsonl("web/b.jsonl", texts(50, "new"))
    assert location.run("demo_refresh").success and location.not_fresh() == set()
    released = (location.project.out / "tokenizer" / "tokenizer.json").read_bytes()
    assert location.shown("demo_tokenizer") == alone
    assert alone["sha256"] == hashlib.sha256(released).hexdigest()

    location.edit(tokenizer={"train": {"vocab_size": 310}})
    location.reload()
    assert "demo_tokenizer" in location.not_fresh()
    assert location.run("demo_refresh").success and location.not_fresh() == set()
    assert location.shown("demo_tokenizer")["vocabulary"] == 310
