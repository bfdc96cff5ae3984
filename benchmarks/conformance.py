"""Compares ids and masks with transformers and an independent judge, under real chat templates.

usage: conformance.py [--record] [TEMPLATE...]. `--record` saves what the judge expects of the named
templates, for tests/tokenizing/chat/test_conformance.py, which runs without transformers.
"""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.conformance_cases import BOS, EOS, KINDS, all_templates, base_tokenizer, cases
from benchmarks.harness import empty_folder, peers_python, timed
from shardmill.base.documents import bounds_of
from shardmill.base.errors import ShardmillError
from shardmill.checks.fidelity.comparing import faults
from shardmill.checks.fidelity.expected import Expected, SampledDocument
from shardmill.lanes.account import OpenPieceAccount
from shardmill.lanes.entries import entry_maker
from shardmill.lanes.job import Job
from shardmill.lanes.piece import encoder_for
from shardmill.recipe.lane import Tokenizing
from shardmill.recipe.source import Columns
from shardmill.recipe.tokenizer import TokenizerSpec
from shardmill.tokenizing.chat.masks import mask_faults
from shardmill.tokenizing.files import find_tokenizer

RECORDED = Path(__file__).parents[1] / "tests/tokenizing/chat/conformance.json"
EXACT, INEXPRESSIBLE, REFUSED, WRONG = "exact", "inexpressible", "refused", "wrong"
JOINED = "joined"  # the cause of an exact result, where the template was proven once and not run on the case
Verdict = tuple[str, str]  # one of those, and the cause


def save_tokenizer(folder: Path, base: dict[str, Any], template: Path, added: dict[str, bool]) -> Path:
    """`added` says of each token whether it is special. They are in the config alone."""
    first = len(base["model"]["vocab"])
    listed = {
        first + at: {"content": text, "special": special, "normalized": False}
        for at, (text, special) in enumerate(added.items())
    }
    config = {"bos_token": BOS, "eos_token": EOS, "added_tokens_decoder": listed}
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(json.dumps(base))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_bytes(template.read_bytes())
    return folder


def fingerprint(ids: Any, mask: Any, lengths: Any) -> str:
    return hashlib.sha256(np.concatenate([ids, mask, lengths[:-1]]).astype("<u4")).hexdigest()[:12]


def verdicts(folder: Path, expected: dict[str, Any]) -> Iterator[tuple[str, Verdict]]:
    """`expected` has for each case the ids and mask, or their fingerprint, or None if it has no rendering."""
    for title, case in cases().items():
        if title not in expected:
            continue
        files = find_tokenizer(TokenizerSpec(path=str(folder), template_options=case.pop("options")))
        job = Job(files, Tokenizing(), None, Columns(), None, None, "chat")
        try:
            yield title, _verdict(job, case, expected[title])
        except ShardmillError as error:
            yield title, (REFUSED, str(error))


def _verdict(job: Job, record: dict[str, Any], expected: Any) -> Verdict:
    encoder: Any = encoder_for(job)
    account = OpenPieceAccount()
    inputs = [entry_maker(job, account)(0, json.loads(json.dumps(record)))[1]]
    rendered: list[Any] = []
    encoded = encoder.plain.encode(
        inputs, lambda rest: rendered.extend(rest) or encoder.encode_rendered(rest)
    )
    if encoded.rejected:
        return REFUSED if expected else INEXPRESSIBLE, encoded.rejected[0].reason
    if not expected:
        return WRONG, "accepted, though transformers fails on it, or leaves out or reorders a turn"
    ids, mask, decode = encoded.ids, encoded.mask, encoder.tokenizer.decode
    if fingerprint(ids, mask, encoded.lengths) != (
        expected if isinstance(expected, str) else fingerprint(**expected)
    ):
        if isinstance(expected, str):
            return WRONG, f"other ids or mask: trains {decode(ids[mask == 1])!r}"
        if len(encoded.lengths) != len(expected["lengths"]):
            return WRONG, f"{len(encoded.lengths)} documents, not {len(expected['lengths'])}"
        if ids.tolist() != expected["ids"]:
            return (
                WRONG,
                f"other ids: {decode(ids)[-200:]!r}, not {decode(np.array(expected['ids']))[-200:]!r}",
            )
        return (
            WRONG,
            f"trains {decode(ids[mask == 1])!r}, not {decode(ids[np.array(expected['mask'], bool)])!r}",
        )
    bounds = bounds_of(encoded.lengths)
    for _, fault in mask_faults(ids, mask, bounds[:-1], encoder.rules):
        return WRONG, f"the mask check fails it: {fault}"
    counted = frozenset(account.unread), frozenset([*encoded.flagged, *account.flagged])
    parts = tuple(SampledDocument(ids[a:b], mask[a:b], len(bounds) == 2) for a, b in pairwise(bounds))
    for part in parts:
        for fault in faults(
            replace(part, parts=parts), record, None, Expected(job, encoder.tokenizer.special, *counted)
        ):
            return WRONG, f"source_fidelity fails it: {fault}"
    return EXACT, "" if rendered else JOINED


def report(kind: str, found: dict[str, dict[str, Verdict]]) -> bool:
    conversations: Counter[str] = Counter()
    outcomes: Counter[str] = Counter()
    notes = []
    for name, own in found.items():
        kinds = [outcome for outcome, _ in own.values()]
        conversations.update(kinds)
        outcomes[next((outcome for outcome in (WRONG, REFUSED) if outcome in kinds), EXACT)] += 1
        notes += [
            f"- {name}, {title}: {outcome}: {why}"
            for title, (outcome, why) in own.items()
            if outcome in (WRONG, REFUSED)
        ]
    print(
        f"\n{len(found)} templates, up to {len(cases())} conversations each, under the `{kind}` tokenizer\n"
    )
    print("| | Templates | Conversations |\n|---|---:|---:|")
    for outcome, title in (
        (EXACT, "Ids and mask exact, and both checks pass"),
        (INEXPRESSIBLE, "Refused, and the template cannot express it"),
        (REFUSED, "Refused, though the template can express it"),
        (WRONG, "Wrong"),
    ):
        print(
            f"| {title} | {'' if outcome == INEXPRESSIBLE else outcomes[outcome]} | {conversations[outcome]} |"
        )
    joined = [list(own.values()).count((EXACT, JOINED)) for own in found.values()]
    proven = sum(map(bool, joined))
    print(f"| Of the exact ones, joined from a proven frame without Jinja | {proven} | {sum(joined)} |")
    print("", *notes, sep="\n")
    return not outcomes[WRONG] and proven >= len(found) / 2 and outcomes[EXACT] >= 0.9 * len(found) > 0


def main(*arguments: str) -> None:
    folder, paths = empty_folder("conformance"), all_templates()
    paths = {name: paths[name] for name in arguments if name != "--record"} or paths
    bases = {kind: base_tokenizer(kind) for kind in KINDS}
    work = {"cases": cases(), "bases": bases, "templates": {name: str(path) for name, path in paths.items()}}
    (folder / "work.json").write_text(json.dumps(work))
    timed([peers_python(), Path(__file__).with_name("conformance_peer.py"), BOS, EOS], folder)
    judged, passed = json.loads((folder / "expected.json").read_text()), True
    for kind, base in bases.items():
        found = {
            name: dict(
                verdicts(save_tokenizer(folder / kind / name, base, paths[name], own["added"]), own[kind])
            )
            for name, own in judged.items()
        }
        passed &= report(kind, found)
    if "--record" in arguments:
        for own in judged.values():
            own |= {kind: {title: e and fingerprint(**e) for title, e in own[kind].items()} for kind in KINDS}
        RECORDED.write_text(json.dumps(judged, indent=1, ensure_ascii=False) + "\n")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
