"""The model with a destination, a second workspace that falls behind, rollbacks and a withheld lane.

Every record has a mark of its own. The oracle searches files for the marks as text and as tokens.
"""

import shutil

import pytest

from shardmill.base.errors import ShardmillError
from shardmill.building.history import log
from shardmill.building.rollback import rollback
from shardmill.recipe.load import load_recipe
from shardmill.tools.fetch import fetch
from shardmill.tools.publish import publish
from tests.building.model import CHANGES, SAME, Model
from tests.building.oracle import marks_in, tokens_of
from tests.support import Project, snapshot

PRIVATE = "mail"  # a source and lane, which is published until it is withheld


class PublishingModel(Model):
    def __init__(self, folder, number):
        self.destination, self.other = folder / "destination", Project(folder / "other")
        self.url, self.mail, self.withheld = f"file://{self.destination}", [], False
        self.banned = set()  # marks that a publish has told the destination to leave out
        self.known_to_other = set()  # marks that the second workspace's recipe and list leave out
        self.head, self.seen = None, {}  # the destination's release, and the last that each workspace saw
        super().__init__(folder, number)
        (self.other.folder / "data").symlink_to(self.project.folder / "data")
        self._publish(self.project)
        self.pull()

    def changes(self):
        own = PublishingModel
        more = {own.publish: 8, own.publish_from_other: 4, own.pull: 1, own.withhold: 2, own.lose_list: 1}
        return CHANGES | more | {own.bad_refresh: 3, own.gutted_refresh: 2, Model.remove: 4}

    def step(self):
        super().step()
        self._require_absent(self.destination, self.banned)
        self._require_absent(self.project.folder / "out", self._removed_marks())
        for digest in (entry.digest for entry in self._log() if entry.kept and self.withheld):
            kept = self.project.folder / "out/.demo.history" / digest
            assert '"withheld": "private"' in (kept / "shardmill.json").read_text()

    def publish(self):
        self._publish(self.project)
        return SAME

    def publish_from_other(self):
        """It reads the same upstream files, with the recipe and the list that it last pulled."""
        try:
            self.other.build(allow_shrink=True)
        except ShardmillError:  # its old recipe may not suit the files any more
            return SAME
        before = snapshot(self.destination)
        if self.banned - self.known_to_other - self._mail_marks() or (
            self._mail_banned() and not self.other_withholds
        ):
            with pytest.raises(ShardmillError, match="Nothing was published"):
                publish(load_recipe(self.other.path), self.other.settings(), replace=True)
            assert snapshot(self.destination) == before
        else:
            self._publish(self.other)
        return SAME

    def pull(self):
        for name in ("recipe.yaml", "shardmill.removed"):
            if (self.project.folder / name).exists():
                shutil.copy(self.project.folder / name, self.other.folder)
        self.known_to_other, self.other_withholds = self._removed_marks(), self.withheld
        return SAME

    def withhold(self):
        if not self.withheld:
            self.withheld = True
            self.project.recipe(**self._recipe()[0])
            with pytest.raises(ShardmillError, match="withhold"):
                publish(load_recipe(self.project.path), self.project.settings(), replace=True)
        return SAME

    def lose_list(self):
        (self.project.folder / "shardmill.removed").unlink(missing_ok=True)
        return SAME

    def bad_refresh(self):
        """Wrong records come in, are published, and are then rolled back."""
        good, (source, name) = self._published_good(), self._file()
        records = self.files[source][name]
        self.files[source][name] = [*records, *(self._fresh(source) for _ in range(3))]
        self._restore_after_bad(*good)
        self.files[source][name] = records
        return SAME

    def gutted_refresh(self):
        """A loss is accepted by mistake, is published, and is then rolled back."""
        good = self._published_good()
        with self._cut_short():
            self._restore_after_bad(*good)
        return SAME

    def _published_good(self):
        return snapshot(self.project.out), self._publish(self.project)

    def _restore_after_bad(self, local, public):
        digest = self.head
        self._write()
        if not self.project.build(allow_shrink=True).changed:  # no set reads that far
            return
        self._publish(self.project)
        assert self._fetched(digest) == public
        if self.chance(0.5):
            shutil.rmtree(self.project.folder / ".shardmill")
        rollback(load_recipe(self.project.path), self.project.settings())
        assert self.project.build().held
        assert snapshot(self.project.out) == local
        assert self._publish(self.project) == public

    def _publish(self, project):
        """Returns what a reader then gets. Over another workspace's release, only `replace` may change anything."""
        recipe, before = load_recipe(project.path), snapshot(self.destination)
        try:
            done = publish(recipe, project.settings())
            assert self.head in (None, self.seen.get(project), done.commit), "it replaced a release unseen"
        except ShardmillError as error:
            assert self.head != self.seen.get(project), error
            assert snapshot(self.destination) == before
            done = publish(recipe, project.settings(), replace=True)
        self.head = self.seen[project] = done.commit
        if project is self.project:
            self.banned |= self._removed_marks() | (self._mail_marks() if self.withheld else set())
        public, local = self._fetched(), snapshot(project.out)
        shards = {name: data for name, data in public.items() if name.endswith((".u32", ".npz", ".npy"))}
        assert shards.items() <= local.items()
        # The search can fail: it finds what was published.
        assert marks_in(shards) and marks_in(shards) <= marks_in(snapshot(self.destination))
        self._require_absent(self.destination, self.banned)
        return public

    def _fetched(self, revision=None):
        folder = self.destination.with_name("fetched")
        shutil.rmtree(folder, ignore_errors=True)
        return snapshot(fetch(self.url, folder, revision).folder)

    def _log(self):
        return log(load_recipe(self.project.path), self.project.settings().workspace)

    def _require_absent(self, folder, marks):
        assert not marks & marks_in(snapshot(folder)), f"{folder.name} holds what was removed or withheld"

    def _removed_marks(self):
        return marks_in(dict(enumerate(self.removed)))

    def _mail_marks(self):
        return marks_in(dict(enumerate(map(tokens_of, self.mail))))

    def _mail_banned(self):
        return self._mail_marks() <= self.banned

    def _fresh(self, source):
        record, mark = super()._fresh(source), f"<{next(self.serial)}>"
        return mark + record if isinstance(record, str) else [record[0] + mark, *record[1:]]

    def _records(self, source, count):
        """A conversation that goes on from another would share its mark, and stay when that one is removed."""
        if source == "talk":
            return [self._fresh(source) for _ in range(count)]
        return super()._records(source, count)

    def _write(self):
        super()._write()
        self.mail = self.mail or [self._fresh("web") for _ in range(12)]
        if not (self.project.folder / "data/mail.jsonl").exists():
            self.project.jsonl("data/mail.jsonl", self.mail)

    def _recipe(self):
        recipe, members = super()._recipe()
        recipe["sources"] |= {PRIVATE: "data/mail.jsonl", "notes": "data/notes.jsonl"}
        if not (self.project.folder / "data/notes.jsonl").exists():
            self.project.jsonl("data/notes.jsonl", ["A lane that is always published."])
        recipe["lanes"][PRIVATE] = {"withhold": "private"} if self.withheld else {}
        recipe["sets"]["office"] = {"layout": "flat", "folder": "office", "lanes": [PRIVATE, "notes"]}
        return recipe | {"publish": {"url": self.url}}, members
