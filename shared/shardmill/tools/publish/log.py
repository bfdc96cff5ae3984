"""The releases that a destination has, and how a Hub repo's commits name them."""

import re
from dataclasses import replace

from shardmill.base.digests import bytes_digest
from shardmill.base.errors import ShardmillError
from shardmill.hub.client import Entry, MissingRevision, Repo
from shardmill.recipe.publish import is_repo_name, is_url
from shardmill.release.index import INDEX_FILE, Index
from shardmill.release.manifest import CARD_FILE, MANIFEST_FILE
from shardmill.tools.publish.bucket import Bucket
from shardmill.tools.publish.destination import PublishedRelease

_TITLE = re.compile(r"Publish (\S+) ([0-9a-f]{12})")
_DESCRIPTION = re.compile(r"release: ([0-9a-f]{32})\s+documents: (\d{1,20})\s+tokens: (\d{1,20})")


def destination_name(name: str) -> str:
    """A URL, or a repo's name, also where `name` is its `hf://` URL or the page that `publish` prints."""
    pages = "|".join(map(re.escape, ["hf://datasets/", "https://huggingface.co/datasets/", Repo("").page]))
    name = re.sub(f"^(?:{pages})(.*?)/?$", r"\1", name)
    if not is_url(name) and not is_repo_name(name):
        raise ShardmillError("Name a repo as `owner/name`, or give a URL such as `s3://bucket/name`.")
    return name


def destination_log(name: str) -> list[PublishedRelease]:
    """Newest first. `fetch` can bring each of them."""
    if is_url(name := destination_name(name)):
        return [
            PublishedRelease(each.release, each.name, each.published, each.documents, each.tokens)
            for each in Bucket(name).releases()
        ]
    if not (releases := _hub_log(Repo(name))):
        raise ShardmillError(f"`{name}` holds no Shardmill release: it has no {INDEX_FILE}.")
    return releases


def commit_of(repo: Repo, revision: str | None) -> str:
    """`revision` is a branch, tag or commit, or the start of a release's digest."""
    try:
        return repo.with_retries(lambda: repo.commit(revision))
    except MissingRevision:
        wanted = str(revision)
        found = [each for each in _hub_log(repo) if each.digest.startswith(wanted[: len(each.digest)])]
        if len({each.digest[:12] for each in found}) != 1:
            raise ShardmillError(
                f"`{repo.name}` has no such branch, tag or commit, and no one release with that digest. "
                f"`shardmill log {repo.name}` lists its releases."
            ) from None
        return str(found[0].commit)


def digest_at(repo: Repo, commit: str, tree: dict[str, Entry]) -> str | None:
    files = [tree[path] for path in (MANIFEST_FILE, CARD_FILE) if path in tree]
    return bytes_digest(b"".join(repo.read(commit, file) for file in files)) if INDEX_FILE in tree else None


def commit_message(release: PublishedRelease) -> str:
    return (
        f"Publish {release.name} {release.digest[:12]}\n\n"
        f"release: {release.digest}\ndocuments: {release.documents}\ntokens: {release.tokens}"
    )


def is_publish(title: str) -> bool:
    return bool(_TITLE.match(title))


def _hub_log(repo: Repo) -> list[PublishedRelease]:
    commits, releases = repo.with_retries(repo.commits), []
    for commit in commits:
        if title := _TITLE.match(commit.title):
            release = PublishedRelease(title[2], title[1], commit.created_at.isoformat(), commit=commit.commit_id)
            if said := _DESCRIPTION.search(f"{commit.title} {commit.message}"):
                release = replace(release, digest=said[1], documents=int(said[2]), tokens=int(said[3]))
            releases.append(release)
    # No commit's title names a release that was squashed or uploaded by other means.
    head = commits[0].commit_id
    if not releases and INDEX_FILE in (tree := repo.with_retries(lambda: repo.tree(head))):
        name = Index.parse(repo.read(head, tree[INDEX_FILE]), INDEX_FILE).name
        return [PublishedRelease(str(digest_at(repo, head, tree)), name, commit=head)]
    return releases
