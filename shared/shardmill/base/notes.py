"""Notes on a result that is right, and could be better. A result that would be wrong is an error.

They follow the data into the index, card, terminal and UI.
"""

from shardmill.base.models import Model

PREFIX = "Note: "


class Note(Model):
    subject: str  # the name of a source, lane, set or held-out text, or "" for the whole recipe
    kind: str  # stable, for scripts
    text: str  # a whole sentence. It is published, so it quotes no record or path


class Notes:
    """What is said here enters the release, so it may depend on the recipe, the lock and the inputs alone."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, str], Note] = {}

    def add(self, subject: str, kind: str, text: str) -> None:
        """Replaces an earlier note of the same subject and kind."""
        self._found[subject, kind] = Note(subject=subject, kind=kind, text=text)

    def all(self) -> tuple[Note, ...]:
        return tuple(self._found[key] for key in sorted(self._found))
