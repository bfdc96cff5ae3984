"""Archives, workbooks, splits, and what a file's home says about it."""

import datetime
import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

from shardmill.api.memory import records_of
from shardmill.base.errors import ShardmillError
from shardmill.base.store import Store
from shardmill.recipe.load import load_recipe
from shardmill.recipe.model import Recipe
from shardmill.recipe.source import SourceSpec
from shardmill.sources.listing import list_source, splits_of
from shardmill.sources.pieces import cut_file, read_piece
from tests.stand_in_hub.contents import jsonl, parquet
from tests.stand_in_s3 import s3
from tests.support import snapshot, texts

__all__ = ["s3"]
CASES = Path(__file__).with_name("cases")


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def ods(sheets):
    def cell(value):
        kind = "string" if isinstance(value, str) else f'float" office:value="{value}'
        return f'<table:table-cell office:value-type="{kind}"><text:p>{value}</text:p></table:table-cell>'

    def table(name, rows):
        body = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
        return f'<table:table table:name="{name}">{body}</table:table>'

    tables = "".join(table(*sheet) for sheet in sheets.items())
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f"<office:document-content>{tables}</office:document-content>",
        }
    )


@pytest.fixture
def read(tmp_path):
    """Writes files, and gives the records of a source."""

    def read(path, files=(), **keys):
        for name, data in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        spec, store = SourceSpec(path=path, base=tmp_path, **keys), Store(tmp_path / ".home")
        records = [
            record
            for file in list_source("s", spec, Recipe.model_construct(), store)
            for span in cut_file(file, spec.reading, store)
            for _, record in read_piece(file, span, store).records()
        ]
        return [each["text"] if list(each) == ["text"] else each for each in records]

    return read


def named(*names):
    return {name: jsonl([name]) for name in names}


@pytest.mark.parametrize(
    ("path", "keys", "found"),
    [
        ("d", {}, ["d/more.jsonl", "d/train.jsonl"]),
        ("d/**/*.jsonl", {}, ["d/more.jsonl", "d/train.jsonl"]),
        ("d", {"split": "validation"}, ["d/dev/a.jsonl", "d/valid.jsonl"]),
        ("d", {"split": "test"}, ["d/test.jsonl"]),
        ("d/test.jsonl", {}, ["d/test.jsonl"]),
        ("d/val*", {}, ["d/valid.jsonl"]),
        ("d/dev", {}, ["d/dev/a.jsonl"]),
        ("*/dev/*.jsonl", {}, ["d/dev/a.jsonl"]),
        ("d/*.jsonl", {"split": "all"}, ["d/more.jsonl", "d/test.jsonl", "d/train.jsonl", "d/valid.jsonl"]),
        ("d/more.jsonl", {"split": "validation"}, ["d/more.jsonl"]),
        ("eval", {}, ["eval/train.jsonl"]),
    ],
)
def test_a_source_reads_one_split(read, path, keys, found):
    files = named("d/train.jsonl", "d/more.jsonl", "d/test.jsonl", "d/valid.jsonl", "d/dev/a.jsonl")
    assert read(path, files | named("eval/train.jsonl", "eval/test.jsonl"), **keys) == found


def test_a_split_that_is_not_there_names_those_that_are(read, tmp_path):
    with pytest.raises(ShardmillError, match=r"no file is of the split `train`.*`split: test`"):
        read("d", named("d/test.jsonl", "d/val.jsonl"))
    assert splits_of(SourceSpec(path="d", base=tmp_path), Store(tmp_path / ".home")) == {"test", "validation"}


def test_articles_that_only_sound_like_splits_are_read(read):
    pages = {"m/dev/setup.md": "Set up.", "m/testing.md": "Test.", "m/use.md": "Use."}
    articles = {
        "a/blood-test.txt": "Blood.",
        "a/eval.txt": "Eval.",
        "a/b.txt": "B.",
        "a/c.txt": "C.",
        "a/d.txt": "D.",
    }
    reviews = {f"r/{split}/pos/{n}.txt": f"{split} {n}" for split in ("test", "train") for n in range(2)}
    assert read("m", pages) == list(pages.values())
    assert len(read("a", articles)) == 5
    assert read("r", reviews) == ["train 0", "train 1"]
    assert read("p", {"p/train.en": "One.\nTwo.", "p/test.en": "Three."}) == ["One.", "Two."]


INSIDE = named("d/train.jsonl", "d/test.jsonl", "d/.hidden.jsonl", "__MACOSX/d/x.jsonl") | {
    "d/README.md": b"Hi"
}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.zip", zipped(INSIDE)),
        ("a.tar", tarred(INSIDE)),
        ("a.TGZ", tarred(INSIDE, "w:gz")),
        ("a.tar.bz2", tarred(INSIDE, "w:bz2")),
        ("a.tar.xz", tarred({"../inner.zip": zipped(INSIDE)}, "w:xz")),
        ("b.tar", tarred({"part_data.xz": tarred(INSIDE, "w:xz")})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_is_read_as_its_folder(read, name, data):
    assert read(name, {name: data}) == ["d/train.jsonl"]
    assert read(name, split="test") == ["d/test.jsonl"]
    with pytest.raises(ShardmillError, match=f"{name} is .*cut off"):
        read(name, {name: data[: 1024 if name.endswith(".tar") else len(data) - 30]})


def test_an_archive_beside_its_unpacked_files_is_read_once(read):
    assert read("d", named("d/a.jsonl") | {"d/all.zip": zipped(named("d/a.jsonl", "d/b.jsonl"))}) == [
        "d/a.jsonl",
        "d/b.jsonl",
    ]


def test_what_lies_beside_the_data_is_skipped(read):
    assert read("a", named("a/x.jsonl") | {"a/DATASHEET.md": "About", "a/LICENSE-MIT": "Terms"}) == [
        "a/x.jsonl"
    ]
    assert read("b", {"b/1.md": "One", "b/2.md": "Two", "b/site.css": "p {}"}) == ["One", "Two"]
    assert read("c", {"c/1.txt": "One", "c/1.pdf": "%PDF-1.4"}) == ["One"]
    with pytest.raises(ShardmillError, match=r"2\.pdf is a PDF"):
        read("c", {"c/2.pdf": "%PDF-1.4"})
    with pytest.raises(ShardmillError, match=r"a\.docx is a word processor.*pandoc"):
        read("a.docx", {"a.docx": b"PK\x03\x04 word/document.xml"})


def test_a_workbook_is_read_as_its_sheets(read):
    rows = read("qa.xlsx", {"qa.xlsx": (CASES / "qa.xlsx").read_bytes()})
    assert len(rows) == 3 and rows[0] == {
        "Question": "When does the harbour open?",
        "Answer": "It opens at dawn.",
    }
    train = [["Survey"], ["id", "text"], [7, "One, two; three."], [0.1, "007"]]
    sheets = {
        "Read me": [["Made in March."]],
        "train": train,
        "test": [["id", "text"], [9, "Held."]],
        "Blank": [],
    }
    assert read("a.ods", {"a.ods": ods(sheets)}) == [
        {"id": "7", "text": "One, two; three."},
        {"id": "0.1", "text": "007"},
    ]
    with pytest.raises(ShardmillError, match=r"b.xlsx is damaged"):
        read("b.xlsx", {"b.xlsx": b"PK\x03\x04 and no more"})


def test_a_table_with_no_header_keeps_its_first_row(read):
    rows = read("a.csv", {"a.csv": (CASES / "headerless_three.csv").read_bytes()})
    assert [row["column_2"] for row in rows] == [f"News from the quay, part {n}" for n in range(1, 7)]
    assert read("a.csv", column_names=["id", "title", "body"])[0]["id"] == "1"
    for above in ("sep=,\n", "# Exported in March\n\n"):
        assert (
            read("a.csv", {"a.csv": above.encode() + (CASES / "headerless_three.csv").read_bytes()}) == rows
        )
    survey = "Time,What did you like about your stay with us?\n9:00,The view.\n9:30,The quiet at night.\n"
    assert len(read("b.csv", {"b.csv": survey})) == 2
    assert len(read("c.csv", {"c.csv": "remark,2019,2020\nIt rose a little each month.,1,2\n"})) == 1


def test_init_takes_a_workbook_and_asks_for_a_headerless_tables_column(shardmill):
    assert "It opens at dawn." in shardmill("init", CASES / "qa.xlsx", "--tokenizer", "tokenizer")
    with pytest.raises(ShardmillError, match=r"(?s)has no header row.*--field column_3"):
        shardmill("init", CASES / "headerless_three.csv", "--tokenizer", "tokenizer")


def test_a_duration_in_memory_is_as_in_parquet(read):
    rows = [{"text": "It took", "time": datetime.timedelta(minutes=1, milliseconds=500)}]
    in_memory = list(records_of(pa.Table.from_pylist(rows)))
    assert read("a.parquet", {"a.parquet": parquet(rows)}) == in_memory == [{"text": "It took", "time": 60.5}]


def test_an_open_quotation_mark_far_into_a_tsv(read):
    rows = [*texts(3000), '"It opens', "It goes on", 'It ends"']
    table = "text\tlabel\n" + "".join(f"{row}\ta\n" for row in rows)
    assert [row["text"] for row in read("a.tsv", {"a.tsv": table})] == rows
    with pytest.raises(ShardmillError, match=r"line 3003: .*`quoted: false`"):
        read("a.tsv", {"a.tsv": table.replace("\n", '\n"Quoted"\ta\n', 1)})


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.csv", "One, two;a\n", {"sep": ";", "column_names": ["text", "label"]}),
        ("a.csv", "x\ntext|label\nOne, two|a\n", {"delimiter": "|", "skiprows": 1}),
        ("a.json", '{"v": [1], "rows": [{"text": "One, two", "label": "a"}]}', {"field": "rows"}),
    ],
)
def test_a_cards_reader_options_apply(hub, read, name, data, options):
    card = yaml.safe_dump({"configs": [{"config_name": "default", "data_files": name, **options}]})
    hub.add("org/web", {name: data, "README.md": f"---\n{card}---\n"})
    assert read("hf://datasets/org/web") == [{"text": "One, two", "label": "a"}]


def test_the_hubs_parquet_branch(hub, read):
    names = ["default/test/0000.parquet", "default/train/0000.parquet"]
    hub.add("org/web", {name: parquet([name]) for name in names}, branch="refs/convert/parquet")
    path = "hf://datasets/org/web@refs/convert/parquet"
    assert read(path) == read(f"{path}/default") == names[1:]
    assert read(path, split="test") == read(f"{path}/default/test/*.parquet") == names[:1]


def test_an_archive_on_the_hub_is_rebuilt_from_the_lock(hub, project):
    hub.add("org/web", {"data.zip": zipped(named("a.jsonl"))})
    project.recipe({"s": "hf://datasets/org/web/data.zip"})
    project.build()
    hub.add("org/web", {"data.zip": zipped(named("b.jsonl"))})
    shutil.rmtree(project.folder / ".shardmill")
    project.build(locked=True)
    assert project.documents("s") == ["a.jsonl"]


def test_folder_markers_in_a_bucket_are_no_files(s3, read):
    import s3fs

    system = s3fs.S3FileSystem(skip_instance_cache=True)
    objects = dict.fromkeys(["d/", "d/sub/", "d/empty/", "d/sub_$folder$"], b"") | named(
        "d/a.jsonl", "d/sub/b.jsonl"
    )
    for key, data in objects.items():
        system.call_s3("put_object", Bucket=s3.bucket, Key=key, Body=data)
    for path in ("d", "d/", "d/*"):
        spec = SourceSpec(path=f"{s3.url}/{path}")
        assert [file.name for file in list_source("s", spec, Recipe.model_construct(), None)] == [
            "a.jsonl",
            "sub/b.jsonl",
        ]
    assert read(f"{s3.url}/d") == ["d/a.jsonl", "d/sub/b.jsonl"]


def test_a_withheld_lanes_file_is_left_out_of_another_lanes_folder(project):
    project.jsonl("d/open.jsonl", texts(3))
    project.jsonl("d/private.jsonl", texts(3, "private"))
    lanes = {"all": {}, "own": {"withhold": "personal"}}
    project.recipe({"all": "d", "own": "d/private.jsonl"}, lanes=lanes)
    project.build()
    assert project.documents("all") == texts(3)
    assert b"private" not in snapshot(project.out)["README.md"]
    project.recipe({"all": "d/priv*", "own": "d/private.jsonl"}, lanes=lanes)
    with pytest.raises(ShardmillError, match="a withheld lane reads the same files"):
        project.build()


def test_an_empty_description_and_a_list_of_functions(project):
    assert load_recipe(project.recipe({"s": "a.txt"}, description=None)).description == ""
    with pytest.raises(ShardmillError, match=r"`lanes.s.clean` takes one function.*calls them"):
        load_recipe(project.recipe({"s": "a.txt"}, lanes={"s": {"clean": ["mine:a", "mine:b"]}}))
