"""Publishes a recipe's release if its bytes pass every check now, and keeps receipts for the sensor."""

import contextlib
from dataclasses import dataclass

from shardmill.base.errors import ShardmillError
from shardmill.base.progress import Progress
from shardmill.building.context import Settings, Workspace
from shardmill.recipe.load import repo_variable, url_variable
from shardmill.recipe.model import Recipe
from shardmill.recipe.publish import HubHistory
from shardmill.release.recipe import RECIPE_FILE
from shardmill.tools.publish.destination import Destination, LocalFiles, PublishOptions
from shardmill.tools.publish.gate import PublicCopy, public_copy
from shardmill.tools.publish.omitted import Omitted
from shardmill.tools.publish.receipts import ReceiptFile

__all__ = ["Delivery", "Published", "no_destination", "publish", "published_digest"]


@dataclass(frozen=True)
class Delivery:
    """What a publish did at one destination."""

    name: str
    url: str
    commit: str | None  # the revision that holds the release; None after a dry run that found differences
    uploaded: tuple[str, ...]
    deleted: tuple[str, ...]
    unchanged: tuple[str, ...]
    bytes: int  # to be sent for `uploaded`, with equal files counted once


@dataclass(frozen=True, repr=False)
class Published(Delivery):
    """The fields of a `Delivery` are those of the first destination."""

    repo: str | None
    digest: str  # `release_digest` of the local folder
    destinations: tuple[Delivery, ...]
    notices: tuple[str, ...]

    def __repr__(self) -> str:
        places = (
            f"{d.url}: {len(d.uploaded):,} uploaded, {len(d.deleted):,} deleted" for d in self.destinations
        )
        return f"<Published {'; '.join(places)}>"


def no_destination(recipe: Recipe) -> str:
    return (
        "Nothing is published until you name a repo or a URL. Set `publish.repo` or `publish.url` in the "
        f"recipe, or {repo_variable(recipe.name)} or {url_variable(recipe.name)}."
    )


def published_digest(recipe: Recipe, workspace: Workspace) -> str | None:
    """The `release_digest` of the local release that every destination holds, or None.

    It asks them. For one that cannot be reached, it goes by what this workspace last published there.
    """
    spec = recipe.publish
    receipts = [ReceiptFile.of(recipe, workspace, name).read() for name in (spec.repo, spec.url) if name]
    releases = {receipt.release if receipt else "" for receipt in receipts}
    if len(releases) != 1 or not all(releases):
        return None
    for place, receipt in zip(
        _destinations(recipe, workspace, PublishOptions(Progress())), receipts, strict=True
    ):
        with contextlib.suppress(ShardmillError):
            if receipt and not place.is_at(receipt):
                return None
    return releases.pop()


def publish(
    recipe: Recipe,
    settings: Settings,
    dry_run: bool = False,
    progress: Progress | None = None,
    replace: bool = False,
    *,
    allow_disclosure: bool = False,
    hub_history: HubHistory | None = None,
) -> Published:
    """Nothing is sent until every destination has been compared. The last three arguments are the command's flags."""
    if not recipe.publish.destinations:
        raise ShardmillError(no_destination(recipe))
    if hub_history not in (None, "squash", "keep"):
        raise ShardmillError("`hub_history` is `squash` or `keep`.")
    progress, done = progress or Progress(), []
    options = PublishOptions(progress, recipe.keep_releases, replace, allow_disclosure, hub_history)
    with public_copy(recipe, settings, progress) as copy:
        places = _destinations(recipe, settings.workspace, options)
        for place in places:
            progress.stage(f"Comparing with {place.name}")
            place.look()
        local = _with_omissions(copy, places)
        if local.digest != copy.release:
            progress.say(_why_another_digest(local))
        for place, found in [(place, place.compare(local)) for place in places]:
            commit = None if found else found.head
            if not dry_run:
                # A failure may leave a switch unseen, or files to clear, so the sensor must try again.
                place.receipt.write(seen=[place.digest, local.digest])
                commit = place.send(found)
                place.receipt.write([local.digest], commit, copy.release)
            done.append(
                Delivery(
                    place.name, place.url, commit, found.changed, found.deleted, found.unchanged, found.bytes
                )
            )
    return Published(
        **vars(done[0]),
        repo=recipe.publish.repo,
        digest=copy.release,
        destinations=tuple(done),
        notices=tuple(note for place in places for note in place.notes),
    )


def _why_another_digest(local: LocalFiles) -> str:
    text = f"The published copy of release {local.copy.release[:12]} is {local.digest[:12]}"
    if not local.private:
        return f"{text}, since it leaves out what may be private, such as a recipe with `where` or `ignore`."
    return (
        f"{text}. It leaves out withheld lanes, and the files that would tell of withheld, removed or held-out "
        f"texts, such as {RECIPE_FILE} and fates/."
    )


def _with_omissions(copy: PublicCopy, places: list[Destination]) -> LocalFiles:
    """A lane that has left the recipe stays withheld, in case an older recipe publishes later."""
    omitted = Omitted.of(copy.index, copy.private.removed)
    for before in (place.held.omitted for place in places if place.held):
        disclosed = before.disclosed_by(copy.index, copy.private.removed)
        omitted |= Omitted(
            lanes=tuple({*before.lanes} - {*disclosed.lanes}),
            sources=tuple({*before.sources} - {*disclosed.sources}),
        )
    omitted.add_to(copy.folder)
    return LocalFiles(copy, omitted)


def _destinations(recipe: Recipe, workspace: Workspace, options: PublishOptions) -> list[Destination]:
    """Their clients are slow to import."""
    spec, places = recipe.publish, list[Destination]()
    if spec.repo:
        from shardmill.tools.publish.hub import HubDestination

        places.append(HubDestination(spec, options, ReceiptFile.of(recipe, workspace, spec.repo)))
    if spec.url:
        from shardmill.tools.publish.bucket_publishing import BucketDestination

        places.append(BucketDestination(spec.url, options, ReceiptFile.of(recipe, workspace, spec.url)))
    return places
