"""Random changes to a project, each built and then judged: python -m tests.building.model [STEPS] [FIRST ROUND]

A round is seeded by its number, so `python -m tests.building.model 1 ROUND` repeats the one that failed.
Six rounds of this model alternate with six of `publishing_model`, which adds a destination and a second workspace.
"""

import contextlib
import itertools
import json
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

from shardmill.base.progress import Progress
from shardmill.building.context import Settings, Workspace
from shardmill.building.release import build
from shardmill.building.shrinking import Shrank
from shardmill.recipe.load import load_recipe
from shardmill.tools.gc import collect
from shardmill.tools.why.removing import remove_records
from tests.building.oracle import decode, judge, tokens_of
from tests.support import WORDS, NoWorkers, Project, snapshot

STEPS_A_ROUND = 25
LAYOUTS = ("flat", "packed", "rows", "per_shard", "packed", "rows")
# Sources, lanes and sets go by these keys here, and by changing names in the recipe.
LANES = {"web": ["web", "extra"], "talk": ["talk"], "news": ["news"]}
OPTIONAL = ("extra", "news")
WIDTH = 96  # of a packed row
LOSSES = ("edit", "delete_file", "truncate")
FEWEST = 24  # documents of a source, so that no build is rightly refused

# What a step promises of the release.
SAME, GROWS, KEEPS_SPLIT, MAY_MOVE = "same shards", "more shards", "same validation", "warned of"


class Model:
    def __init__(self, folder, number):
        self.project, self.random, self.serial = (
            Project(folder / "live"),
            random.Random(number),
            itertools.count(),
        )
        self.files = {source: {} for source in ("web", "extra", "talk", "news")}
        self.names, self.hidden, self.seed, self.linked = {}, set(), 0, False
        self.lanes = {lane: self._dedup(0.25) for lane in LANES}
        layouts = [LAYOUTS[number % len(LAYOUTS)], *[self.random.choice(LAYOUTS)] * self.chance(0.25)]
        self.sets = {f"set{at}": self._new_set(layout) for at, layout in enumerate(layouts)}
        self.before, self.awaited, self.log = {}, None, []
        self.removed, self.suspended = set(), set()  # the second: what validation has or may wait for
        self.copied = set()  # documents that the files have had twice
        for source, own in self.files.items():
            for _ in range(2):
                own[self._file_name()] = self._records(source, FEWEST // 2 + 2)
        self._build(MAY_MOVE)

    def step(self):
        change = self.random.choices(*zip(*self.changes().items(), strict=True))[0]
        self.log.append(change.__name__)
        promise = change(self)
        if self.chance(0.2) and change is not Model.hide_or_restore:  # as when a night's changes add up
            self.log[-1] += " and append"
            self.append()
            promise = GROWS if promise == SAME else promise
            if change is Model.rename_file:  # one that also grew is a new file, which a cap may not reach
                promise = MAY_MOVE if self._capped() else KEEPS_SPLIT
        self._build(promise)

    def changes(self):
        return CHANGES

    def append(self):
        source, name = self._file()
        self.files[source][name] += self._records(source, self.random.choice([1, 2, 9]))
        return GROWS

    def append_own_lines(self):
        source, name = self._file()
        self.files[source][name] += self.files[source][name][-12:]
        return GROWS

    def add_file(self):
        source, _ = self._file()
        self.files[source][self._file_name()] = self._records(source, self.random.choice([1, 12]))
        return GROWS

    def edit(self):
        """Rewrites or removes a document, which is often one of validation."""
        source, name = self._file()
        records, held = self.files[source][name], {d for s in self.before.values() for d in s.held}
        places = [at for at, each in enumerate(records) if tokens_of(each) in held and self.chance(0.6)]
        at = self.random.choice(places or range(len(records)))
        removes = self.chance(0.4) and len(records) > 1 and self._spare(source, [records[at]])
        records[at : at + 1] = [] if removes else [self._fresh(source)]
        return MAY_MOVE

    def remove(self):
        source, name = self._file()
        line, record = self.random.choice(list(enumerate(self.files[source][name], 1)))
        used = {lane for spec in self.sets.values() for lane in spec.get("mix") or spec["lanes"]}
        read = any(source in LANES[lane] for lane in used)
        if read and all(self._spare(each, [record] * 99) for each in self.files):
            place = f"{self.project.folder}/data/{source}/{name}:{line}"
            remove_records(load_recipe(self.project.path), [place], self.project.settings(), Progress())
            self.removed.add(tokens_of(record))
        return MAY_MOVE

    def delete_file(self):
        source, name = self._file()
        if self._spare(source, self.files[source][name]):
            del self.files[source][name]
        return MAY_MOVE

    def truncate(self):
        """An upstream job cuts a lane's files, and is then repaired. Sometimes the loss is accepted in between."""
        good = {key: each.split for key, each in self.before.items()}
        with self._cut_short():
            if accepted := self.chance(0.5):
                self._build(MAY_MOVE)
        if accepted:
            self._build(MAY_MOVE)
            for key, each in self.before.items():
                for lane in good[key].keys() - self._capped():
                    assert each.split[lane] == good[key][lane], f"the validation of {lane} did not return"
        return SAME

    @contextlib.contextmanager
    def _cut_short(self):
        """Halves every file of a lane, which the gate must stop."""
        lanes = {lane for each in self.before.values() for lane in each.lanes if {*LANES[lane]} - self.hidden}
        sources = LANES[self.random.choice(sorted(lanes))]
        whole, before = {source: self.files[source] for source in sources}, snapshot(self.project.out)
        for source, own in whole.items():
            self.files[source] = {name: records[: len(records) // 2 + 1] for name, records in own.items()}
        self._write()
        with pytest.raises(Shrank, match="At fault"):
            self.project.build()
        assert snapshot(self.project.out) == before
        yield
        self.files |= whole

    def rename_file(self):
        source, name = self._file()
        self.files[source][self._file_name()] = self.files[source].pop(name)
        return SAME

    def rename(self):
        """Gives new names to some sources, lanes and sets at once."""
        keys = [*(("source", s) for s in self.files), *(("lane", lane) for lane in [*LANES, "link"])]
        keys += [("set", key) for key in self.sets]
        for key in self.random.sample(keys, self.random.choice([1, 3, len(keys)])):
            self.names[key] = f"{key[1]}_{next(self.serial)}"
        return SAME

    def hide_or_restore(self):
        if not self.hidden:
            self.awaited = self.before
        self.hidden ^= {
            self.random.choice(sorted(self.hidden) if self.hidden and self.chance(0.8) else OPTIONAL)
        }
        return MAY_MOVE

    def link(self):
        self.linked = not self.linked
        return SAME

    def change_cap(self):
        options = self.lanes[self.random.choice(list(LANES))]
        if not options.pop("max_tokens", None) or self.chance(0.5):
            options["max_tokens"] = self.random.choice([1200, 1600, 2500])
        return MAY_MOVE

    def change_weights(self):
        for spec in self.sets.values():
            if "mix" in spec:
                spec["mix"] = self._mix(spec["mix"])
        return KEEPS_SPLIT

    def change_seed(self):
        self.seed += 1
        return MAY_MOVE

    def gc(self):
        collect(self.project.settings().workspace)
        return SAME

    def delete_store(self):
        shutil.rmtree(self.project.folder / ".shardmill")
        return SAME

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, kind, key):
        return self.names.get((kind, key), key)

    def _capped(self):
        return {lane for lane, options in self.lanes.items() if "max_tokens" in options}

    def _dedup(self, probability):
        """No two documents here are near-copies, so `near` must drop what `exact` does."""
        return {"dedup": self.random.choice(["exact", "near"])} if self.chance(probability) else {}

    def _new_set(self, layout):
        choice, dedup = (
            self.random.choice,
            self._dedup(0.3) | ({"val_from": "tail"} if self.chance(0.3) else {}),
        )
        if layout == "rows":
            sizes = {"seq_len": 32, "rows_per_shard": 30, "val_documents": choice([0, 5, 5])}
            return {"layout": "rows", "lanes": self.random.sample(["web", "news"], 2), **sizes, **dedup}
        mix = self._mix(choice([LANES, LANES, ["talk"], ["news", "web"]]))
        if layout == "packed":
            sizes = {"seq_len": WIDTH, "rows_per_shard": choice([12, 30]), "val_documents": choice([0, 6, 6])}
            more = choice(
                [{"mix": mix}, {"lanes": list(mix)}, {"mix": mix, "max_epochs": 2}, {"mix": mix, "rows": 14}]
            )
            return {"layout": "packed", "long": "cut", **sizes, **more, **dedup}
        sizes = {"shard_tokens": 1000, "val_tokens": choice([0, 120, 120])}
        files = {"files": "per_shard"} if layout == "per_shard" else {}
        return {"layout": "flat", "mix": mix, **sizes, **files, **dedup}

    def _mix(self, lanes):
        weights = {lane: self.random.randint(1, 3) for lane in lanes}
        return {lane: weight / sum(weights.values()) for lane, weight in weights.items()}

    def _file_name(self):
        return f"{self.random.choice('amz')}{next(self.serial)}.jsonl"

    def _file(self):
        source = self.random.choice([source for source in self.files if source not in self.hidden])
        return source, self.random.choice(sorted(self.files[source]))

    def _spare(self, source, records):
        left = Counter(tokens_of(each) for file in self.files[source].values() for each in file)
        return len((left - Counter(map(tokens_of, records))).keys() - self.removed) >= FEWEST

    def _fresh(self, source):
        def words(most):
            return " ".join(self.random.choices(WORDS, k=self.random.randint(1, most)))

        if source == "talk":
            return [f"#{next(self.serial)} {words(2)}", words(3), *[words(2), words(3)] * self.chance(0.3)]
        return f"{next(self.serial)} {words(self.random.choice([6, 6, 6, 20]))}"

    def _records(self, source, count):
        """Some are copies, from other sources too, and some conversations go on from an earlier one."""
        kin = [s for s in self.files if (s == "talk") == (source == "talk")]
        known = [each for s in kin for file in self.files[s].values() for each in file]
        records = [self._fresh(source) for _ in range(count)]
        for copy in self.random.sample(known, min(len(known), self.random.choice([0, 0, 1, 3]))):
            longer = source == "talk" and self.chance(0.7)
            records.append([*copy[:2], f"and {next(self.serial)}?", "x" * 60] if longer else copy)
        return self.random.sample(records, len(records))

    def _write(self):
        """Files that are as they should be stay untouched."""
        wanted, data = {}, self.project.folder / "data"
        for source, own in self.files.items():
            for name, records in () if source in self.hidden else own.items():
                wanted[data / source / name] = "".join(json.dumps(_as_json(each)) + "\n" for each in records)
        for path in set(data.glob("*/*")) - set(wanted):
            path.unlink()
        for path, text in wanted.items():
            if not path.exists() or path.read_text() != text:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)

    def _recipe(self):
        """Returns the recipe, and for each set the keys of its lanes by their names."""
        lanes = {
            self.name("lane", lane): {"source": [self.name("source", s) for s in LANES[lane]], **options}
            for lane, options in self.lanes.items()
        }
        sets, members = {}, {}
        for key, spec in self.sets.items():
            members[key] = {self.name("lane", lane): lane for lane in spec.get("mix") or spec["lanes"]}
            named = {"lanes": list(members[key])}
            if "mix" in spec:
                named = {"mix": {name: spec["mix"][lane] for name, lane in members[key].items()}}
            sets[self.name("set", key)] = spec | named | {"folder": key}
        first, link = self.sets["set0"], self.name("lane", "link")
        if self.linked and first["layout"] == "flat" and "dedup" not in first:
            target = next(lane for lane in first["mix"] if lane not in OPTIONAL)
            lanes[link], members["linked"] = {"link": self.name("lane", target)}, {link: target}
            sets["linked"] = first | {"mix": {link: 1}, "folder": "linked"}
        sources = {
            self.name("source", s): {
                "path": f"data/{s}/*.jsonl",
                "piece_bytes": 768,
                "optional": s in OPTIONAL,
            }
            for s in self.files
        }
        return {"sources": sources, "lanes": lanes, "sets": sets, "seed": self.seed}, members

    def _build(self, promise):
        self._write()
        recipe, members = self._recipe()
        self.project.recipe(**recipe)
        self._judge(recipe, members, promise, self._build_past_gate())

    def _build_past_gate(self):
        """The gate may stop only a step that takes data away, and then leaves the release as it was."""
        before = snapshot(self.project.out)
        try:
            return self.project.build().changes
        except Shrank:
            assert self.log[-1].startswith(LOSSES), "the gate stopped a build that lost nothing"
            assert snapshot(self.project.out) == before
            return self.project.build(allow_shrink=True).changes

    def _judge(self, recipe, members, promise, changes):
        now, records = {}, [each for own in self.files.values() for file in own.values() for each in file]
        copies = Counter(text for each in records for text in {tokens_of(each), tokens_of(each, WIDTH)})
        self.copied |= {text for text, count in copies.items() if count > 1}
        for key, lanes in members.items():
            files = {name: self._files_of(lane) for name, lane in lanes.items()}
            if key == "linked":  # it has the very bytes of its target, which set0 is judged for
                ((link, target),) = lanes.items()
                found = decode(self.project.out, "linked")
                assert (found.train[link], found.validation[link]) == now["set0"].lanes[target]
            else:
                name = self.name("set", key)
                found = judge(
                    self.project.out,
                    recipe,
                    name,
                    files,
                    self.removed,
                    self.suspended & self.copied,
                    key in self.before,
                )
                now[key] = Judged(found, lanes, files if recipe["sets"][name]["layout"] == "rows" else {})
        for key in self.before:
            said = [line for line in changes if f"Set `{self.name('set', key)}`" in line]
            self._compare(key, self.before[key], now[key], promise, said)
        if self.awaited and not self.hidden:
            assert {k: s.split for k, s in now.items()} == {k: s.split for k, s in self.awaited.items()}
        if not self.hidden or (promise == MAY_MOVE and self.log[-1] != "hide_or_restore"):
            self.awaited = None
        self.before = now
        self.suspended = self.suspended.union(*(each.held | each.unseen for each in now.values()))
        self._rebuild_from_lock()

    def _files_of(self, lane):
        return [
            file
            for source in LANES[lane]
            if source not in self.hidden
            for file in self.files[source].values()
        ]

    def _compare(self, key, before, now, promise, said):
        spec = self.sets[key]
        if before.split != now.split:
            # A split that has lost documents takes new ones, and loses no more.
            refilled = all({*before.split[lane]} <= {*now.split.get(lane, ())} for lane in before.split)
            refilled &= promise != SAME and bool(self.suspended - before.held)
            assert promise == MAY_MOVE or refilled, f"the validation of {key} changed"
            assert said, f"the validation of {key} changed without a word"
        elif spec["layout"] != "rows":  # whose last validation documents may be in no whole row
            assert not said, said
        disturbed = self.log[-1].startswith(("edit", "remove", "delete_file", "rename_file", "change_seed"))
        if disturbed and spec["layout"] != "rows":
            for lane in before.split.keys() - self._capped():
                width = spec.get("seq_len")
                present = {tokens_of(each, width) for file in self._files_of(lane) for each in file}
                left = present.intersection(before.split[lane]) - set(now.split[lane]) - self.removed
                assert not left or (lane == "talk" and width), f"{left} left the validation of {lane}"
        if not self.log[-1].startswith(("change_seed", "change_cap")):
            for lane in before.split.keys() & now.split.keys() - self._capped():
                new = set(now.split[lane]) - self.suspended
                assert not new.intersection(before.lanes[lane][0]), f"{lane} validates on what it trained on"
        if promise == SAME:
            assert now.shards == before.shards
        elif promise == GROWS:
            finished = sorted(before.shards)[: -1 if spec["layout"] == "packed" else None]
            assert [index for index in finished if now.shards.get(index) != before.shards[index]] == []

    def _rebuild_from_lock(self):
        elsewhere = self.project.folder.with_name("elsewhere")
        shutil.rmtree(elsewhere, ignore_errors=True)
        (out := elsewhere / "out/demo").mkdir(parents=True)
        shutil.copy(self.project.out / "shardmill.lock", out)
        build(load_recipe(self.project.path), Settings(Workspace.at(elsewhere), workers=1, locked=True))
        again, wanted = snapshot(out), snapshot(self.project.out)
        assert [name for name in {*again, *wanted} if again.get(name) != wanted.get(name)] == []


class Judged:
    """A decoded set, with its lanes under the model's keys."""

    def __init__(self, found, lanes, files):
        # A validation document of `rows` that lies in the last partial row is in no shard.
        self.unseen = set()
        for name in filter(found.validation.get, files):
            own = {tokens_of(each) for file in files[name] for each in file}
            self.unseen |= own.difference(found.train[name], found.validation[name])
        self.shards = found.shards
        self.lanes = {lane: (found.train[name], found.validation[name]) for name, lane in lanes.items()}
        self.split = {lane: sorted(validation) for lane, (_, validation) in self.lanes.items()}
        self.held = {document for documents in self.split.values() for document in documents}


def _as_json(record):
    if isinstance(record, str):
        return {"text": record}
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, record, strict=False)]}


CHANGES = {
    Model.append: 3,
    Model.append_own_lines: 1,
    Model.add_file: 2,
    Model.edit: 4,
    Model.remove: 2,
    Model.delete_file: 2,
    Model.truncate: 2,
    Model.rename_file: 1,
    Model.rename: 3,
    Model.hide_or_restore: 3,
    Model.link: 1,
    Model.change_cap: 2,
    Model.change_weights: 1,
    Model.change_seed: 1,
    Model.gc: 1,
    Model.delete_store: 1,
}


def run_round(folder, number, steps=STEPS_A_ROUND, kind=Model):
    """Returns the steps that it took."""
    with mock.patch("shardmill.base.workers.LocalWorkers", NoWorkers):
        model = kind(folder, number)
        try:
            for _ in range(steps):
                model.step()
        except Exception as error:
            error.add_note(f"Round {number}, after: {', '.join(model.log)}\n{model.project.path.read_text()}")
            raise
    return model.log


def main(steps=2000, first=0):
    from tests.building.publishing_model import PublishingModel

    taken = Counter()
    for number in range(first, first + -(-steps // STEPS_A_ROUND)):
        with tempfile.TemporaryDirectory() as folder:
            log = run_round(
                Path(folder), number, kind=PublishingModel if number // len(LAYOUTS) % 2 else Model
            )
            taken.update(step.removesuffix(" and append") for step in log)
        print(f"round {number}: {taken.total():,} steps found nothing", flush=True)
    print(", ".join(f"{step} {count}" for step, count in taken.most_common()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
