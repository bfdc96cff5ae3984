"""The receipts of formats 1 and 2. They lay in the store, one for the Hub and one for a URL."""

from pathlib import Path

from shardmill.base.digests import digest
from shardmill.recipe.publish import is_url


def receipt_in_store(work: Path, destination: str) -> tuple[Path, str]:
    """The file, and the `repo` that it has if it is this destination's."""
    if is_url(destination):
        return work / "published-url.json", digest(destination)
    return work / "published.json", destination
