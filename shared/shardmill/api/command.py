"""What `shardmill build` does once its arguments are parsed."""

from typing import Any

from shardmill.api.session import open_session
from shardmill.base.terminal import show_json


def build_and_show(recipe: str, as_json: bool, **options: Any) -> int:
    """Returns the exit status."""
    with open_session(recipe, **options) as session:
        release = session.build()
    if as_json:
        show_json(release.to_dict())
    else:
        release.show()
    return 0 if release.passed else 1
