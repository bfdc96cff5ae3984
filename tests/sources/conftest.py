import itertools
import json
import shutil

import pytest

from shardmill.base.digests import stamp
from shardmill.base.errors import Rejected
from shardmill.base.lock import LOCK_FILE
from shardmill.base.store import Store
from shardmill.recipe.source import Reading
from shardmill.sources.files import LocalFile
from shardmill.sources.pieces import by_bytes, cut_file, read_piece


class Desk:
    """Reads files as a lane does, without tokenizing them."""

    def __init__(self, folder):
        self.folder, self.store, self._numbers = folder, Store(folder / "home"), itertools.count()

    def file(self, name, data):
        path = self.folder / f"{next(self._numbers)}-{name}"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return LocalFile(name, path.stat().st_size, stamp(path.stat()), path)

    def cut(self, file, **keys):
        return cut_file(file, Reading(**keys), self.store)

    def digests(self, file, **keys):
        return [read_piece(file, span, self.store).digest for span in self.cut(file, **keys)]

    def numbered(self, file, **keys):
        """Each record's line or row in the file, and the record or, in capitals, why it is rejected."""
        found, lines = [], 0
        for span in self.cut(file, **keys):
            piece = read_piece(file, span, self.store)
            before = lines if by_bytes([span]) else span.start
            found += [
                (before + row, record.reason.upper() if isinstance(record, Rejected) else record)
                for row, record in piece.records()
            ]
            lines += piece.rows
        return found

    def read(self, name, data, **keys):
        return [record for _, record in self.numbered(self.file(name, data), **keys)]


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    return Desk(tmp_path_factory.mktemp("desk"))


def as_released(project, change=lambda pin: None):
    """Leaves only the lock, with its files marked as version 0.1 wrote them."""
    lock = json.loads((project.out / LOCK_FILE).read_text()) | {"format": 1}
    for pinned in lock["sets"].values():
        del pinned["lanes"]
    for pin in itertools.chain(*lock["sources"].values()):
        change(pin)
    for folder in (project.out, project.folder / ".shardmill"):
        shutil.rmtree(folder)
    project.out.mkdir()
    (project.out / LOCK_FILE).write_text(json.dumps(lock))
