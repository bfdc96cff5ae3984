"""`shardmill init`."""

import shlex
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated

import typer

from shardmill.base.display import reasons
from shardmill.base.notes import PREFIX
from shardmill.base.terminal import show, show_parts, show_table, size_text
from shardmill.recipe.formats import FORMATS
from shardmill.recipe.sets import SPECS
from shardmill.tools.init import start
from shardmill.tools.init.survey import Survey
from shardmill.tools.inspect.samples import LEGEND, show_passages


def _one_of(choices: Collection[str]) -> Callable[[str | None], str | None]:
    def checked(name: str | None) -> str | None:
        if name is not None and name not in choices:
            raise typer.BadParameter(f"choose from {', '.join(choices)}")
        return name

    return checked


def init(
    files: Annotated[
        list[str], typer.Argument(help="Files, folders, globs or URLs of text, conversations or a crawl.")
    ],
    tokenizer: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="A Hub repo, a folder, a tokenizer.json or a SentencePiece .model. "
            "`train`, or `train:8000` with a size, has the build train one.",
        ),
    ],
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The recipe's name.",
            show_default="the one source's, else this folder's",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            "--layout",
            metavar="LAYOUT",
            callback=_one_of(SPECS),
            help="flat, packed or rows.",
            show_default="packed with conversations, else flat",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Where to write the recipe.", show_default="recipes/NAME.yaml"),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            callback=_one_of(tuple(FORMATS)),
            help="The files' format: `text` is a document a line, and `document` a document a file.",
            show_default="detected",
        ),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The encoding of the files that are not UTF-8, such as `cp1252`."),
    ] = None,
    source_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="[SOURCE.]KEY=VALUE",
            help="A key that says how to read every source, or one: `--set notes.header_row=2`. May be repeated.",
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(
            "--field",
            metavar="COLUMN",
            help="The column with the text or the conversation. Or, repeated, keys of `columns`: "
            "`--field prompt=A --field response=B`. Each is for the files that have its column.",
            show_default="detected",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            "--ignore", metavar="COLUMN", help="A column that is meant to go unused. May be repeated."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            "--where",
            metavar="COLUMN=VALUE",
            help="Keep only these records, as the lane's `where` does: `--where label=1`. May be repeated.",
        ),
    ] = None,
    max_broken: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE", min=0, max=1, help="The share of broken records to drop.", show_default="0.05"
        ),
    ] = None,
) -> None:
    """Look at your files, and write a commented recipe that builds them."""
    started = start(
        files,
        tokenizer,
        name,
        layout,
        output,
        format,
        field or (),
        ignore or (),
        where or (),
        max_broken,
        encoding,
        source_keys or (),
    )
    draft = started.draft
    show_table(
        ("source", "kind", "field", "files", "size", "documents", "tokens", "left out"),
        [(source, *_cells(survey)) for source, survey in draft.surveys.items()],
    )
    show(f"\n{LEGEND}", "dim")
    for survey in draft.surveys.values():
        _show_sample(survey)
    for decision in draft.decisions():
        show(decision, "yellow")
    for note in started.notes:
        show(PREFIX + note.text, "dim")
    show(f"\nWrote {started.path}, with one {started.layout} set. Next:", "bold")
    show(f"  shardmill build {draft.name if output is None else shlex.quote(str(started.path))}")


def _show_sample(survey: Survey) -> None:
    assert survey.first
    show_parts((survey.name, "bold"), (f"  {survey.first[1]}", None))
    show_passages(survey.sample)
    show()


def _cells(survey: Survey) -> list[object]:
    about, account = "~" * survey.is_estimate, survey.account
    return [
        survey.kind,
        survey.spec.field or "",
        len(survey.files),
        size_text(survey.size),
        f"{about}{survey.documents:,}",
        f"{about}{survey.tokens:,}",
        reasons(account.dropped)
        + f" of the first {account.records:,}" * (bool(account.dropped) and not survey.whole),
    ]
