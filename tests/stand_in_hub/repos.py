"""The stand-in's repos: branches of commits, each a whole tree in memory."""

import hashlib
import itertools
import time
from dataclasses import dataclass, field
from functools import cached_property

_numbers = itertools.count()


@dataclass(frozen=True)
class Blob:
    data: bytes
    lfs: bool

    @cached_property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()

    @cached_property
    def oid(self):
        """Git's id, which for an LFS file is that of its pointer."""
        stored = f"oid sha256:{self.sha256}\nsize {len(self.data)}\n".encode() if self.lfs else self.data
        return hashlib.sha1(b"blob %d\0%s" % (len(stored), stored)).hexdigest()

    def entry(self, path):
        lfs = {"lfs": {"oid": self.sha256, "size": len(self.data), "pointerSize": 130}} if self.lfs else {}
        return {"type": "file", "path": path, "size": len(self.data), "oid": self.oid, **lfs}


def goes_to_lfs(path, size, sample):
    return size > 10 << 20 or b"\0" in sample[:512] or path.endswith((".parquet", ".npy", ".npz", ".gz"))


@dataclass(frozen=True)
class Commit:
    sha: str
    parent: "Commit | None"
    message: str
    tree: dict
    time: float = field(default_factory=time.time)

    @property
    def files(self):
        return {path: blob.data for path, blob in sorted(self.tree.items()) if path != ".gitattributes"}


class Repo:
    def __init__(self, private=False):
        self.private, self.gated, self.read_only = private, False, False
        self.branches, self.commits, self.objects, self.parts = {}, {}, {}, {}
        self.commit("main", "initial commit", {".gitattributes": Blob(b"*.npy filter=lfs\n", False)})

    def at(self, revision):
        return self.branches.get(revision) or self.commits.get(revision)

    def commit(self, branch, message, changes):
        """A change to None deletes the path."""
        parent = self.branches.get(branch)
        tree = {path: blob for path, blob in ((parent.tree if parent else {}) | changes).items() if blob}
        commit = Commit(hashlib.sha1(b"%d" % next(_numbers)).hexdigest(), parent, message, tree)
        self.objects |= {blob.sha256: blob for blob in changes.values() if blob and blob.lfs}
        self.branches[branch] = self.commits[commit.sha] = commit
        return commit

    def squash(self, branch, message):
        """Only what a branch still leads to can be read afterwards."""
        self.commit(branch, message, self.branches.pop(branch).tree)
        self.commits = {}
        for commit in self.branches.values():
            while commit:
                self.commits[commit.sha], commit = commit, commit.parent
