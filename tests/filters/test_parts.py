"""A conversation that becomes several documents is kept or dropped whole."""

from tests.filters.pages import QUESTION, words
from tests.tokenizing.chat.talk import reply, user


def talk(seed, last=None):
    """All open alike. Two exchanges never fit one row."""
    said = [" ".join(words(each, 15)) for each in ("ask", "reply", f"ask {seed}", f"reply {seed}")]
    return {"messages": [user(said[0]), reply(said[1]), user(said[2]), reply(last or said[3])]}


def test_every_rule_drops_all_parts_and_only_those(project, shardmill):
    near = talk(0, " ".join(words("reply 0", 14)))
    records = [talk(0), talk(1, QUESTION), talk(2, "No."), talk(3), near, talk(4)]
    project.recipe(
        {"s": project.jsonl("s.jsonl", records)},
        lanes={"s": {"filters": [{"length": {"min_words": 50}}], "dedup": "near"}},
        held_out={"exam": project.jsonl("exam.jsonl", [QUESTION])},
        sets={"main": {"layout": "packed", "seq_len": 300, "long": "split"}},
    )
    shardmill("remove", "recipe.yaml", "s.jsonl:4")
    account = project.build().index.sets["main"].lanes["s"].account
    reasons = ["held_out_exam", "length_min_words", "removed", "near_duplicate"]
    fates = [shardmill.json("why", "recipe.yaml", f"s.jsonl:{line}")["reason"] for line in range(1, 7)]
    assert fates[:4] == [None, *reasons[:3]] and fates[4] and fates[5] is None
    # The first exchange is trained once, and the second exchanges of lines 1 and 6. What a filter drops is not split.
    assert account.dropped == dict(zip([*reasons, "duplicate"], [2, 1, 2, 1, 2], strict=True))
