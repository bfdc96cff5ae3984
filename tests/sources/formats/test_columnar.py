import contextlib
import datetime
import decimal
import io
import os
from dataclasses import dataclass, field, replace

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.base.digests import bytes_digest, digest
from shardmill.base.errors import ShardmillError
from shardmill.sources.files import InputFile
from shardmill.sources.pieces import read_piece
from tests.sources.conftest import as_released
from tests.support import texts

RECORDS = [{"text": text, "n": n} for n, text in enumerate(texts(300))]
TABLE = pa.Table.from_pylist(RECORDS)


def parquet(table=TABLE, **options):
    pq.write_table(table, out := io.BytesIO(), **options)
    return out.getvalue()


def arrow(table=TABLE, new=pa.ipc.new_stream):
    with new(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 100)
    return out.getvalue()


@dataclass(frozen=True)
class Watched(InputFile):
    """Stands for a remote file, and lists the sizes of its reads."""

    data: bytes
    reads: list = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, name, data):
        return cls(name, len(data), os.urandom(8).hex(), data)

    def open(self):
        reads = self.reads

        class Stream(io.BytesIO):
            def read(self, size=-1):
                reads.append(len(data := super().read(size)))
                return data

        return contextlib.closing(Stream(self.data))


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("one-group.parquet", parquet()),
        ("tiny-groups.PARQUET", parquet(row_group_size=2)),
        ("misnamed.csv", parquet(row_group_size=30)),
        ("stream.arrow", arrow()),
        ("file.feather", arrow(new=pa.ipc.new_file)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rows_come_in_pieces_of_about_the_size_asked_for(desk, name, data):
    file = desk.file(name, data)
    assert desk.numbered(file, piece_bytes=3000) == list(enumerate(RECORDS, 1))
    assert 5 <= len(desk.cut(file, piece_bytes=3000)) <= 20
    assert desk.numbered(Watched.of(name, data), piece_bytes=256) == list(enumerate(RECORDS, 1))


def test_the_digest_depends_on_the_values_alone(desk):
    saved = [parquet(), parquet(compression="zstd", use_dictionary=False, row_group_size=7), arrow()]
    assert len({desk.digests(desk.file("a", data))[0] for data in saved}) == 1
    assert desk.digests(desk.file("a", parquet(TABLE.rename_columns(["n", "text"])))) != desk.digests(
        desk.file("a", saved[0])
    )


@pytest.mark.parametrize("save", [parquet, arrow])
def test_values_that_json_lacks(desk, save):
    columns = {
        "bytes": ([b"abc"], "abc"),
        "image": ([{"bytes": b"\xff\xd8"}], {"bytes": None}),
        "time": ([datetime.datetime(2020, 1, 2)], "2020-01-02T00:00:00"),
        "far": (pa.array([2**60], pa.timestamp("ms")), None),
        "long": ([datetime.timedelta(seconds=2)], 2.0),
        "price": ([decimal.Decimal("1.50")], "1.50"),
        "nan": ([float("nan")], None),
        "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), {"a": 1}),
        "json": (pa.ListArray.from_arrays([0, 1], pa.array(['{"a": 1}'], pa.json_())), [{"a": 1}]),
        "label": (pa.array(["x"]).dictionary_encode(), "x"),
    }
    table = pa.table({name: values for name, (values, _) in columns.items()})
    assert desk.read("a", save(table)) == [{name: value for name, (_, value) in columns.items()}]


def test_a_string_that_is_not_utf8_costs_its_row(desk):
    table = pa.table({"text": pa.array([b"a", b"\xff"]).view(pa.string())})
    assert desk.read("a.parquet", parquet(table)) == [{"text": "a"}, "INVALID_ENCODING"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", parquet()[:-20]),
        ("a.parquet", b""),
        ("a.parquet", parquet()[:10] + b"\xff" * 200 + parquet()[210:]),
        ("a.arrow", arrow()[:-200]),
    ],
    ids=range(4),
)
def test_damage_is_refused(desk, name, data):
    with pytest.raises(ShardmillError, match=f"{name} is damaged, cut off or not"):
        desk.read(name, data)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl", "a.txt"])
def test_a_cut_reads_little_and_a_piece_is_one_request(desk, name):
    lines = [f'"{os.urandom(500).hex()}"' for _ in range(2000)]
    table = pa.table({"text": lines, "n": range(2000)})
    file = Watched.of(
        name, parquet(table, row_group_size=100) if "parquet" in name else "\n".join(lines).encode()
    )
    spans = desk.cut(file, piece_bytes=400_000)
    assert sum(file.reads) <= 64 << 10
    file.reads.clear()
    assert read_piece(file, spans[2], desk.store).rows >= 300
    assert len(file.reads) == 1 and file.reads[0] < 500_000


HEAVY = TABLE.append_column("embedding", [[[n / 7] * 64 for n in range(300)]]).append_column(
    "image", [[{"bytes": b"\xff" + os.urandom(300), "path": "a.png"} for _ in range(300)]]
)


@pytest.mark.parametrize("save", [parquet, arrow])
@pytest.mark.parametrize("piece_bytes", [256, 4 << 20])
def test_heavy_columns_stand_as_true_unless_they_are_named(desk, save, piece_bytes):
    def read(used):
        file = replace(desk.file("a", save(HEAVY)), used=used)
        return [record for _, record in desk.numbered(file, piece_bytes=piece_bytes)]

    assert read(()) == [record | {"embedding": True, "image": True} for record in RECORDS]
    assert read(("embedding",))[7] == RECORDS[7] | {"embedding": [1.0] * 64, "image": True}
    assert read(None)[0]["image"] == {"bytes": None, "path": "a.png"}


@pytest.mark.parametrize(
    "record",
    [{"q": b"a", "r": b"b"}, {"id": "1", "prompt": b"a", "input": b"b"}, {"text": "a", "flags": [0, 1]}],
)
def test_text_stored_as_bytes_and_short_lists_are_read(desk, record):
    file = replace(desk.file("a", parquet(pa.Table.from_pylist([record]))), used=())
    assert desk.numbered(file) == [
        (1, {k: v.decode() if isinstance(v, bytes) else v for k, v in record.items()})
    ]


def test_an_unused_column_is_never_decoded_but_is_reported(project):
    data = bytearray(parquet(HEAVY))
    for column in (2, 3):
        start = pq.read_metadata(io.BytesIO(data)).row_group(0).column(column).dictionary_page_offset
        data[start : start + 100] = b"\xff" * 100
    (project.folder / "a.parquet").write_bytes(data)
    project.recipe({"s": "a.parquet"})
    said = " ".join(notice.text for notice in project.build().index.notes)
    assert project.documents("s") == texts(300)
    assert "embedding" in said and "image" in said
    project.recipe({"s": "a.parquet"}, lanes={"s": {"where": {"image.path": "a.png"}}})
    with pytest.raises(ShardmillError, match="damaged"):
        project.build()


def test_a_lock_whose_digests_cover_every_column_still_holds(project):
    (project.folder / "a.parquet").write_bytes(parquet(HEAVY))
    project.recipe({"s": "a.parquet"})
    project.build()
    released = bytes_digest(
        b"\0".join(orjson.dumps(r | {"image": r["image"] | {"bytes": None}}) for r in HEAVY.to_pylist())
    )
    as_released(project, lambda pin: pin["pieces"][0].__setitem__(3, digest("rows", released)))
    project.build(locked=True)
    assert project.documents("s") == texts(300)
    assert project.build().changes == []
