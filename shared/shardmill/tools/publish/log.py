"""The releases that a destination has, and how a Hub repo's commits name them."""

import contextlib
import re
from typing import TYPE_CHECKING

from pydantic import ValidationError

from shardmill.base.digests import bytes_digest
from shardmill.base.errors import ShardmillError
from shardmill.hub.client import Entry, MissingRevision, Repo
from shardmill.recipe.publish import is_repo_name, is_url
from shardmill.release import log
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE
from shardmill.tools.publish.bucket import Bucket, KeptRelease
from shardmill.tools.publish.destination import size_of

if TYPE_CHECKING:
    from huggingface_hub import GitCommitInfo

_TITLE = re.compile(r"Publish (\S+) ([0-9a-f]{12})")


class PublishedEntry(log.Entry):
    name: str  # the recipe's
    commit: str | None = None  # on the Hub


def destination_name(name: str) -> str:
    """A URL, or a repo's name, also where `name` is its `hf://` URL or the page that `publish` prints."""
    pages = "|".join(map(re.escape, ["hf://datasets/", "https://huggingface.co/datasets/", Repo("").page]))
    name = re.sub(f"^(?:{pages})(.*?)/?$", r"\1", name)
    if not is_url(name) and not is_repo_name(name):
        raise ShardmillError("Name a repo as `owner/name`, or give a URL such as `s3://bucket/name`.")
    return name


def destination_log(name: str) -> list[PublishedEntry]:
    """Newest first. `fetch` can bring each of them."""
    if is_url(name := destination_name(name)):
        bucket = Bucket(name)
        return [_at_url(bucket, release) for release in bucket.releases()]
    repo = Repo(name)
    commits = repo.with_retries(repo.commits)
    # No title names a release whose history was squashed by hand.
    named = [commit for commit in commits if is_publish(commit.title)] or commits[:1]
    return [_on_hub(repo, commit) for commit in named]


def commit_of(repo: Repo, revision: str | None) -> str:
    """`revision` is a branch, tag or commit, or the start of a release's digest."""
    try:
        return repo.with_retries(lambda: repo.commit(revision))
    except MissingRevision:
        wanted, commits = str(revision), repo.with_retries(repo.commits)
    titles = [(commit, title[2]) for commit in commits if (title := _TITLE.match(commit.title))]
    found = [commit for commit, start in titles if start.startswith(wanted[:12])] or commits[:1]
    if len({commit.title for commit in found}) > 1 or not _on_hub(repo, found[0]).digest.startswith(wanted):
        raise ShardmillError(
            f"`{repo.name}` has no such branch, tag or commit, nor one release with such a digest. "
            f"`shardmill log {repo.name}` lists its releases."
        )
    return found[0].commit_id


def digest_at(repo: Repo, commit: str, tree: dict[str, Entry]) -> str | None:
    files = [tree[path] for path in (MANIFEST_FILE, CARD_FILE) if path in tree]
    return bytes_digest(b"".join(repo.read(commit, file) for file in files)) if INDEX_FILE in tree else None


def commit_message(name: str, entry: log.Entry) -> str:
    return f"Publish {name} {entry.digest[:12]}\n\n{entry.model_dump_json()}"


def is_publish(title: str) -> bool:
    return bool(_TITLE.match(title))


def _at_url(bucket: Bucket, release: KeptRelease) -> PublishedEntry:
    if release.log:
        return PublishedEntry(**dict(release.log), name=release.name)
    data = bucket.contents(release, INDEX_FILE, bucket.files(release)[INDEX_FILE].object)
    return _from_index(data, release.release, time="")


def _on_hub(repo: Repo, commit: "GitCommitInfo") -> PublishedEntry:
    if (title := _TITLE.match(commit.title)) and (said := re.search(r"\{.*\}", commit.message)):
        with contextlib.suppress(ValidationError):
            entry = log.Entry.model_validate_json(said[0])
            return PublishedEntry(**dict(entry), name=title[1], commit=commit.commit_id)
    tree = repo.with_retries(lambda: repo.tree(commit.commit_id))
    if not (digest := digest_at(repo, commit.commit_id, tree)):
        raise ShardmillError(f"`{repo.name}` holds no Shardmill release: it has no {INDEX_FILE}.")
    data = repo.read(commit.commit_id, tree[INDEX_FILE])
    time = log.time_text(commit.created_at.timestamp())
    return _from_index(data, digest, time).but(commit=commit.commit_id)


def _from_index(data: bytes, digest: str, time: str) -> PublishedEntry:
    """For a release that was published with no entry, or whose commit has lost it."""
    index = Index.parse(data, INDEX_FILE)
    return PublishedEntry(digest=digest, time=time, action="publish", name=index.name, **dict(size_of(index)))
