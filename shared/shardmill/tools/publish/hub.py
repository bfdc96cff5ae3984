"""Moves a Hub repo from what it holds to a checked folder, in one commit on its main branch."""

import contextlib
import math
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    RepoCard,
    get_token,
)
from huggingface_hub.errors import RevisionNotFoundError

from shardmill.base.display import listed
from shardmill.base.errors import ShardmillError
from shardmill.hub import limits
from shardmill.hub.client import LOG_IN, Entry, Interrupted, Missing, MissingRevision, Repo
from shardmill.recipe.publish import PublishSpec
from shardmill.release.index import INDEX_FILE
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE, UNLISTED, parse_manifest
from shardmill.release.public import lanes_of
from shardmill.tools.publish.destination import (
    Destination,
    Difference,
    LocalFiles,
    Overtaken,
    PublishOptions,
    shard_owners,
)
from shardmill.tools.publish.log import commit_message, digest_at, is_publish
from shardmill.tools.publish.omitted import PublishedRelease
from shardmill.tools.publish.receipts import Receipt, ReceiptFile
from shardmill.tools.storage import changed_since_check

STAGING = "shardmill-staging"
STAGING_COMMITS = 100  # at most, of the 128 that the Hub allows in an hour
# In the commit before a squash, so that the next publish finishes what a kill interrupted.
SQUASH_PENDING = "squash: pending"


class HubDestination(Destination):
    def __init__(self, spec: PublishSpec, options: PublishOptions, receipt: ReceiptFile) -> None:
        self.repo, self._spec = Repo(str(spec.repo)), spec
        self._api = self.repo.api
        self._head: str | None = None  # None until the repo exists
        self._tree: dict[str, Entry] = {}
        self._squashing = False
        super().__init__(self.repo.name, self.repo.page, options, receipt)

    def look(self) -> None:
        repo = self.repo
        if not get_token():
            raise ShardmillError(f"Publishing needs a token that may write to `{repo.name}`: {LOG_IN}.")
        with contextlib.suppress(Missing):
            repo.with_retries(lambda: self._api.auth_check(repo.name, repo_type=repo.kind, write=True))
            self._read_head()

    def compare(self, local: LocalFiles) -> Difference:
        self.local = local
        self.repo.with_retries(self._validate_card)
        if self._head:
            self._refuse_public()
        self.refuse_replacing()
        difference = self._difference()
        self._squashing = self._must_squash()
        return difference

    def send(self, difference: Difference) -> str:
        repo, known, compared = self.repo, [difference], self.digest
        if self._head is None:
            repo.with_retries(
                lambda: self._api.create_repo(
                    repo.name, repo_type=repo.kind, private=self._spec.private, exist_ok=True
                )
            )
            self._refuse_public()  # someone else may have made it first
            known.clear()
        self._drop_staging(unless_useful=True)

        def attempt() -> str:
            if not known:  # a commit that failed may have landed, or another may have come first
                self._read_head()
                self.refuse_overtaken(compared)
            if not (now := known.pop() if known else self._difference()):
                return str(self._head)
            try:
                operations = self._operations(now)
                self.progress.stage("Committing")
                return self._commit(operations, self._message(), parent=self._head)
            except RevisionNotFoundError:
                raise Interrupted("another publish deleted the staging branch") from None

        try:
            commit = repo.with_retries(attempt)
        except Overtaken:
            self._drop_staging()
            raise
        if difference:
            tree = repo.with_retries(lambda: repo.tree(commit))
            wrong = [path for path in self.local.hashes if not self._holds(path, tree.get(path))]
            if wrong := wrong + [path for path in difference.deleted if path in tree]:
                raise ShardmillError(
                    f"After commit {commit[:12]}, {wrong[0]} in `{repo.name}` is not as in the release. Publish again."
                )
        self._drop_staging()
        return self._squash() if self._squashing else commit

    def is_at(self, receipt: Receipt) -> bool:
        try:
            head = self.repo.with_retries(self.repo.commit, attempts=1)
        except Missing:
            return False
        return head == receipt.commit or self._digest_at(head) in self.last_seen()

    def last_seen(self) -> set[str]:
        seen, receipt = super().last_seen(), self.receipt.read()
        if receipt and not receipt.seen:  # it has only the commit
            with contextlib.suppress(Missing, MissingRevision):
                seen.add(self._digest_at(receipt.commit) or "")
        return seen

    def _digest_at(self, commit: str) -> str | None:
        return digest_at(self.repo, commit, self.repo.with_retries(lambda: self.repo.tree(commit)))

    def _read_head(self) -> None:
        repo = self.repo
        self._head = head = repo.with_retries(repo.commit)
        self._tree = repo.with_retries(lambda: repo.tree(head))
        self.held = self._held_at(head, self._tree)
        self.digest = digest_at(repo, head, self._tree) if self.held else None

    def _held_at(self, commit: str, tree: dict[str, Entry] | None = None) -> PublishedRelease | None:
        files = tree or self.repo.with_retries(lambda: self.repo.tree(commit))
        return PublishedRelease.read(
            lambda path: self.repo.read(commit, files[path]) if path in files else None
        )

    def _message(self, squashed: bool = False) -> str:
        pending = self._squashing and not squashed
        same = [
            sha256 for path, sha256 in self.local.hashes.items() if self._holds(path, self._tree.get(path))
        ]
        return commit_message(self.local.index.name, self.log_entry(same)) + f"\n{SQUASH_PENDING}" * pending

    def _must_squash(self) -> bool:
        """Stops if the repo's history shows what is private now, and the user has not chosen what to do."""
        repo, private, held = self.repo, self.local.private, self.held
        choice = self.options.hub_history or self._spec.hub_history
        if not self._head or choice == "keep" or not (private or self.local.omitted):
            return False
        commits = repo.with_retries(repo.commits)
        if any(SQUASH_PENDING in commit.message for commit in commits):
            return True
        shown = held and held.shows(private)
        # Whoever published the head has chosen for all that it omits. The flag `squash` goes back on a `keep`.
        if not shown and (
            self.options.hub_history or not held or private.lanes.keys() - {*held.omitted.lanes}
        ):
            earlier = (self._held_at(each.commit_id) for each in commits[1:] if is_publish(each.title))
            shown = next(filter(None, (each.shows(private) for each in earlier if each)), None)
        if shown and not choice:
            raise ShardmillError(
                f"The history of `{self.name}` {shown}, and a new commit would leave that there. Nothing was "
                "published. Run `shardmill publish --hub-history squash`, which deletes every earlier commit for "
                "good, or `--hub-history keep`. `publish.hub_history` in the recipe answers for every time."
            )
        if shown:
            self._refuse_other_refs()
        return bool(shown)

    def _refuse_other_refs(self) -> None:
        refs = self.repo.with_retries(lambda: self._api.list_repo_refs(self.name, repo_type=self.repo.kind))
        if names := [ref.name for ref in refs.branches + refs.tags if ref.name not in ("main", STAGING)]:
            raise ShardmillError(
                f"`{self.name}` has tags or branches that would keep its earlier commits through a squash: "
                f"{listed(names, 5)}. Nothing was published. Delete them on the Hub, or use `--hub-history keep`."
            )

    def _squash(self) -> str:
        repo = self.repo
        self.progress.stage("Squashing the history")
        repo.with_retries(
            lambda: self._api.super_squash_history(
                repo.name, repo_type=repo.kind, commit_message=self._message(squashed=True)
            )
        )
        self.note(f"Squashed the history of `{self.name}`, which now has only this release.")
        return repo.with_retries(repo.commit)

    def _validate_card(self) -> None:
        card = RepoCard((self.local.folder / CARD_FILE).read_text("utf-8"))
        try:
            card.validate(self.repo.kind)
        except ValueError as error:
            said = " ".join(str(error).split())[:500]
            raise ShardmillError(f"The Hub refuses the card: {said}. Mend `publish` in the recipe.") from None

    def _refuse_public(self) -> None:
        name = self.repo.name
        if (
            not self._spec.private
            or self.repo.with_retries(lambda: self._api.dataset_info(name, timeout=30)).private
        ):
            return
        raise ShardmillError(
            f"`{name}` is public, so anyone could read the release. Nothing was published. Make the repo private "
            "in its settings on the Hub, or set `publish.private: false` in the recipe."
        )

    def _holds(self, path: str, entry: Entry | None) -> bool:
        if entry is None or path not in self.local.hashes or entry.size != self.local.size(path):
            return False
        if entry.lfs:
            return entry.hash == self.local.hashes[path]
        with (self.local.folder / path).open("rb") as file:
            return entry.is_in(file)

    def _difference(self) -> Difference:
        local, tree = self.local, self._tree
        changed = [path for path in sorted(local.hashes) if not self._holds(path, tree.get(path))]
        ours = self._published() if MANIFEST_FILE in changed else set(local.hashes)
        if not self.options.replace and (theirs := [p for p in changed if p in tree and p not in ours]):
            raise ShardmillError(
                f"`{self.name}` has its own {listed(theirs, 3)}, which the release would overwrite. Nothing was "
                "published. Name another repo, or run `shardmill publish --replace` once."
            )
        difference = local.difference(self._head, changed, (ours & tree.keys()) - local.hashes.keys())
        if difference:
            self._refuse_excess(difference, (tree.keys() - {*difference.deleted}) | local.hashes.keys())
        return difference

    def _published(self) -> set[str]:
        """The files of the Shardmill release at the head. Other tools write a MANIFEST.sha256 too."""
        if not self.held:
            return set()
        # The index names the shards, so a withheld lane's go even if the manifest is lost.
        files = {CARD_FILE, MANIFEST_FILE, INDEX_FILE, *shard_owners(self.held.index)}
        files |= {lane.fates.file for _, lane in lanes_of(self.held.index) if lane.fates}
        if MANIFEST_FILE in self._tree:
            manifest = self.repo.read(str(self._head), self._tree[MANIFEST_FILE])
            with contextlib.suppress(ShardmillError):
                found = parse_manifest(manifest)
                files |= found.keys() - UNLISTED if INDEX_FILE in found else set()
        return files

    def _refuse_excess(self, difference: Difference, paths: set[str]) -> None:
        """`paths` are those that the repo would have."""
        local = self.local
        entries = {str(each) for path in map(PurePosixPath, paths) for each in (path, *path.parents[:-1])}
        counts = Counter(map(posixpath.dirname, entries))
        count, folder = max((counts[folder], folder) for folder in map(posixpath.dirname, local.hashes))
        largest, changed = max(local.owners, key=local.size), len(difference.changed)
        if count > limits.FOLDER_ENTRIES:
            fault = f"{f'`{folder}`' if folder else 'The top folder'} would have {count:,} entries"
            fault += f", and a folder on the Hub takes {limits.FOLDER_ENTRIES:,}"
            concerned = [path for path in local.hashes if posixpath.dirname(path) == folder]
        elif changed > limits.COMMIT_FILES:
            fault = f"{changed:,} files differ, and a commit on the Hub takes {limits.COMMIT_FILES:,}"
            concerned = list(difference.changed)
        elif local.size(largest) > limits.FILE_BYTES:
            raise ShardmillError(
                f"{largest} has {local.size(largest) / 1e9:,.0f} GB, and a file on the Hub may have "
                f"{limits.FILE_BYTES / 1e9:,.0f} GB. {limits.smaller_files(local.owners[largest])} Nothing was sent."
            )
        else:
            return
        owners = Counter(local.owners[path] for path in concerned if path in local.owners)
        advice = [limits.fewer_files(name, local.index.sets[name].spec) for name, _ in owners.most_common(1)]
        raise ShardmillError(" ".join([f"{fault}.", *advice, "Nothing was sent."]))

    def _operations(self, difference: Difference) -> list[CommitOperation]:
        copies = self._stage(difference) if len(difference.changed) > limits.ADVISED_FILES else {}
        rest = [path for path in difference.changed if path not in copies]
        adds = [add for batch in self._sent(rest) for add in batch]
        return [*map(CommitOperationDelete, difference.deleted), *copies.values(), *adds]

    def _stage(self, difference: Difference) -> dict[str, CommitOperationCopy]:
        """Commits the shards to a side branch a batch at a time, where they outlast an interruption."""
        repo = self.repo
        self._api.create_branch(repo.name, repo_type=repo.kind, branch=STAGING, exist_ok=True)
        paths = sorted(self.local.owners.keys() & {*difference.changed})
        tree = repo.tree(commit := repo.commit(STAGING))
        for batch in self._sent([path for path in paths if not self._holds(path, tree.get(path))]):
            commit = self._commit(batch, "Stage shards", branch=STAGING)
        tree = repo.tree(commit)
        return {
            path: CommitOperationCopy(path, path, src_revision=commit)
            for path in paths
            if self._holds(path, tree.get(path)) and tree[path].lfs
        }

    def _drop_staging(self, unless_useful: bool = False) -> None:
        """An earlier publish may have left there a lane that is withheld now, or text that was removed."""
        repo = self.repo
        with contextlib.suppress(MissingRevision):
            staged = repo.with_retries(lambda: repo.commit(STAGING))
            if unless_useful:
                main, tree = repo.with_retries(lambda: (repo.tree(repo.commit()), repo.tree(staged)))
                if all(entry == main.get(path) or self._holds(path, entry) for path, entry in tree.items()):
                    return
            repo.with_retries(lambda: self._api.delete_branch(repo.name, repo_type=repo.kind, branch=STAGING))

    def _sent(self, paths: list[str]) -> Iterator[list[CommitOperationAdd]]:
        """Uploads the large files' bytes, which no branch shows until a commit names them."""
        local, step = self.local, max(limits.ADVISED_FILES, math.ceil(len(paths) / STAGING_COMMITS))
        for start in range(0, len(paths), step):
            self.progress.stage(f"Uploading files ({start:,} of {len(paths):,} done)")
            batch = [CommitOperationAdd(p, local.folder / p) for p in paths[start : start + step]]
            # One of each first, or the client would send a lane and its link side by side.
            self._preupload({local.hashes[add.path_in_repo]: add for add in batch}.values())
            self._preupload(batch)
            for add in batch:
                if add.upload_info.sha256.hex() != local.hashes[add.path_in_repo]:
                    raise changed_since_check(add.path_in_repo)
            yield batch

    def _preupload(self, adds: Iterable[CommitOperationAdd]) -> None:
        try:
            # The empty .gitignore keeps the repo's own from taking files out of the commit.
            self._api.preupload_lfs_files(
                self.repo.name, adds, repo_type=self.repo.kind, free_memory=False, gitignore_content=""
            )
        except RuntimeError as error:  # the client's wrapper for a failed transfer, and all that Xet says
            if error.__cause__:
                raise
            raise Interrupted("an upload failed") from None
        except ConnectionError as error:
            if "403" in str(error):
                self.repo.refuse_over_quota()
            raise
        except ValueError as error:  # such as a file that is too large
            raise ShardmillError(f"The Hub refused an upload: {' '.join(str(error).split())[:300]}") from None

    def _commit(
        self,
        operations: Sequence[CommitOperation],
        message: str,
        branch: str | None = None,
        parent: str | None = None,
    ) -> str:
        title, _, description = message.partition("\n\n")
        return self._api.create_commit(
            self.repo.name,
            operations,
            repo_type=self.repo.kind,
            commit_message=title,
            commit_description=description,
            revision=branch,
            parent_commit=parent,
        ).oid
