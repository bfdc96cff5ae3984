import gzip
import json
import random
import time

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.building.release import build
from shardmill.filters import redaction
from shardmill.filters.redaction import redacted
from shardmill.recipe.load import load_recipe
from shardmill.tools.why.removing import remove_records
from tests.support import texts

BOTH, EMAIL, IP = ["email", "ip"], "email@example.com", "192.0.2.1"
SECRETS = (b"ana.ruiz", b"93.184.216.34")


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Write to ana.ruiz+x@mail.uni-bonn.de.", f"Write to {EMAIL}."),
        ("<o'brien@corp.ie>, 'b@163.com'", f"<{EMAIL}>, '{EMAIL}'"),
        ("josé@exämple.de mailto:A@B.ORG?s=1", f"{EMAIL} mailto:{EMAIL}?s=1"),
        ("请联系bob@qq.com谢谢", f"请联系{EMAIL}谢谢"),
        (
            r'{"a": "Hi\nbob@x.org\n93.184.216.34", "b": "jos\u00e9@x.es"}',
            rf'{{"a": "Hi\n{EMAIL}\n{IP}", "b": "{EMAIL}"}}',
        ),
        ("see...bob@x.org /u?to=bob%40x.org", f"see...{EMAIL} /u?to=email%40example.com"),
        ("From 93.184.216.34:80, http://151.101.1.69/a.", f"From {IP}:80, http://{IP}/a."),
        ("Use 8.8.8.8, or the server at 12.3.4.5.", f"Use {IP}, or the server at {IP}."),
        ("ip.addr==93.184.216.34 root@93.184.216.34", f"ip.addr=={IP} root@{IP}"),
        ("[2606:4700:4700::1111]:53 2a00:1450:4001:81b:0:0:0:200e.", "[2001:db8::1]:53 2001:db8::1."),
    ],
)
def test_addresses_are_replaced(text, wanted):
    assert redacted(text, BOTH) == wanted
    assert redacted(wanted, BOTH) == wanted


@pytest.mark.parametrize(
    "text",
    [
        "version 4.5.5.64, v1.2.3.40, Version=4.0.30.1, opencv==4.5.5.64, Chrome/120.0.61.71",
        "a ==67.2.0.1, upgrade to 2.4.1.3. Section 21.1.2.4 has 1.3.6.1.4.1 and 10.0.19041.1 and 1.200.100.000",
        "10.0.0.5 192.168.1.1 172.16.4.2 127.0.0.1 169.254.1.1 0.0.0.0 255.255.255.0 224.0.0.251",
        "::1 fe80::1:2 fd00:1:2::3 std::abs x[2000::2] 2020:10:11 12:30:45 20:1a:2b:3c:4d:5e",
        "icon@2x.png react@18.2.0 git@github.com:a/b x@self.weight @ana.ruiz +@pytest.fixture a @ b.co",
    ],
)
def test_what_is_no_public_address_stays(text):
    assert redacted(text, BOTH) == text


def test_keys_give_context_and_none_is_lost():
    record = {"version": "4.5.5.64", "peer": "4.5.5.64", "a@x.org": 1, "b@x.org": 2}
    assert redacted(record, BOTH) == {"version": "4.5.5.64", "peer": IP, EMAIL: 1, f"{EMAIL}-4": 2}
    assert redacted("a@x.org 4.5.5.64", ["ip"]) == f"a@x.org {IP}"


def test_only_the_addresses_of_random_texts_change_and_json_stays_json():
    draw = random.Random(1)
    parts = [
        ("ana@x.org", EMAIL),
        ("93.184.216.34", IP),
        *((w, w) for w in ("né", "10.1.2.3", "3.14", "@", "的")),
    ]
    for _ in range(300):
        pairs = [(draw.choice(parts), draw.choice([" ", "\n", '"', ", ", "\t", ")"])) for _ in range(8)]
        text, wanted = ("".join(part[side] + gap for part, gap in pairs) for side in (0, 1))
        assert redacted(text, BOTH) == wanted == json.loads(redacted(json.dumps(text), BOTH))


def test_long_runs_take_linear_time():
    start = time.process_time()
    for run in ("a", "a@", "a.", "1.", "2001:", "\\", "@a.b"):
        redacted(run * 50_000 + "@x.org 1.2.3.4", BOTH)
    assert time.process_time() - start < 5


def leaks(folder):
    return [
        path for path in folder.rglob("*") if path.is_file() and any(s in path.read_bytes() for s in SECRETS)
    ]


def test_a_text_lane_is_redacted_counted_and_copied_without_the_originals(project):
    records = [
        {"text": "Ask ana.ruiz@x.org at 93.184.216.34 or b@y.org.", "by": "ana.ruiz@x.org"},
        "c&#64;z.org",
    ]
    project.jsonl("a.jsonl", records)
    (project.folder / "mine.py").write_text("import html\ndef clean(texts): return map(html.unescape, texts)")
    lane = {"redact": BOTH, "clean": "mine:clean"}
    project.recipe({"s": {"path": "a.jsonl", "copy_to": "a.jsonl"}}, lanes={"s": lane})
    account = project.build().index.sets["main"].lanes["s"].account
    assert sorted(project.documents("s")) == [f"Ask {EMAIL} at {IP} or {EMAIL}.", EMAIL]
    assert account.flagged == {"redacted_email": 3, "redacted_ip": 1}
    assert json.loads((project.out / "a.jsonl").read_text().splitlines()[0])["by"] == EMAIL
    assert leaks(project.folder) == [project.folder / "a.jsonl"]


def test_a_copy_that_cannot_be_redacted_stops(project):
    (project.folder / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "Ask ana.ruiz@x.org."}\n'))
    project.recipe({"s": {"path": "a.jsonl.gz", "copy_to": "a.gz"}}, lanes={"s": {"redact": "email"}})
    with pytest.raises(ShardmillError, match="Take `copy_to` out"):
        project.build()


def test_reasoning_and_tool_calls_are_redacted(project):
    call = {"function": {"name": "mail", "arguments": json.dumps({"body": "Hi\nana.ruiz@x.org"})}}
    messages = [
        {"role": "user", "content": "Who is at 93.184.216.34?"},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Ask ana.ruiz@x.org.",
            "tool_calls": [call],
        },
        {"role": "tool", "content": '{"to": "ana.ruiz@x.org"}'},
        {"role": "assistant", "content": "I asked ana.ruiz@x.org."},
    ]
    project.jsonl("a.jsonl", [{"messages": messages}])
    project.recipe({"s": "a.jsonl"}, lanes={"s": {"redact": BOTH, "unsupported": "inline"}})
    flagged = project.build().index.sets["main"].lanes["s"].account.flagged
    trained = bytes(token for token in project.ids("s").tolist() if token < 256).decode()
    assert (trained.count(EMAIL), trained.count(IP), "ruiz" in trained) == (4, 1, False)
    assert (flagged["redacted_email"], flagged["redacted_ip"]) == (4, 1)


def test_source_fidelity_fails_a_redaction_that_takes_more_than_the_address(project, monkeypatch):
    monkeypatch.setitem(redaction._FINDERS, "email", lambda text, key: [(0, 11, EMAIL)] * ("@" in text))
    project.jsonl("a.jsonl", ["Ask a@x.org about it."])
    project.recipe({"s": "a.jsonl"}, lanes={"s": {"redact": "email"}})
    verdict = build(load_recipe(project.path), project.settings()).verdict
    assert "changed more than addresses" in str(verdict.failures())


def test_held_out_and_removed_records_are_found_though_redacted(project):
    question, gone = "Which team does ana.ruiz@x.org lead this year?", "A letter from ana.ruiz@x.org."
    project.jsonl("a.jsonl", [gone, f"Quiz. {question} Nobody knows.", *texts(3)])
    project.jsonl("exam.jsonl", [question])
    project.recipe({"s": "a.jsonl"}, held_out={"exam": "exam.jsonl"})
    project.build()
    remove_records(load_recipe(project.path), ["a.jsonl:1"], project.settings(), Progress())
    project.jsonl("a.jsonl", [{"text": gone, "id": 7}], "a")
    project.recipe({"s": "a.jsonl"}, held_out={"exam": "exam.jsonl"}, lanes={"s": {"redact": BOTH}})
    assert project.build().index.sets["main"].lanes["s"].account.dropped == {"held_out_exam": 1, "removed": 2}
    assert sorted(project.documents("s")) == sorted(texts(3))
