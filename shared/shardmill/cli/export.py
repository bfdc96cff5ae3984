"""`shardmill export`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from shardmill.api import commands
from shardmill.base.terminal import show, show_json, show_table
from shardmill.cli import JsonOption, local_folder
from shardmill.recipe.publish import is_url, shown_url
from shardmill.tools.export import FORMATS
from shardmill.tools.summary import show_notes


def export(
    folder: Annotated[
        str,
        typer.Argument(
            help="A release's folder, name in out/ or URL, or one set's folder. For `jsonl`, the recipe."
        ),
    ],
    target: Annotated[str, typer.Argument(help="A new or empty folder, or an fsspec URL.")],
    to: Annotated[str, typer.Option(metavar="|".join([*FORMATS, "jsonl"]), help="The format.")],
    mix: Annotated[
        bool | None,
        typer.Option(
            "--mix/--no-mix",
            help="Apply the weights and shuffle into one stream, or keep the set's own order.",
            show_default="where the trainer needs it",
        ),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Mix, with this seed.", show_default="0")] = None,
    tokens: Annotated[
        int | None,
        typer.Option(
            min=1, help="Mix this many training tokens.", show_default="`train_tokens`, or the set's size"
        ),
    ] = None,
    train_on_prompts: Annotated[
        bool,
        typer.Option(
            "--train-on-prompts", help="Export conversations for a trainer that reads no loss mask."
        ),
    ] = False,
    split_at_eos: Annotated[
        bool,
        typer.Option(
            "--split-at-eos", help="Export conversations whose turns the trainer may take for documents."
        ),
    ] = False,
    tokenizer_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The Hub repo or folder from which nanotron loads the tokenizer.",
            show_default="the recipe's Hub repo, or the export's own copy",
        ),
    ] = None,
    include_withheld: Annotated[
        bool, typer.Option("--include-withheld", help="Export the lanes that are never published, too.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a release's documents in another trainer's format, or the records that it kept as JSON Lines."""
    as_records = to == "jsonl" and not commands.names_release(folder)
    if not (as_records or is_url(folder)):
        folder = str(local_folder(Path(folder)))
        if not os.path.isdir(folder):
            raise typer.BadParameter(f"{folder!r} is not a folder.", param_hint="FOLDER")
    if as_records and (
        mix or train_on_prompts or split_at_eos or (seed, tokens, tokenizer_name) != (None,) * 3
    ):
        raise typer.BadParameter(
            "it writes each record once and in order, and takes no flag about tokens.",
            param_hint="--to jsonl",
        )
    if as_records:
        done = commands.export_records(folder, target, include_withheld)
    else:
        done = commands.export_release(
            folder,
            target,
            to,
            include_withheld=include_withheld,
            mix=mix,
            seed=seed,
            tokens=tokens,
            train_on_prompts=train_on_prompts,
            split_at_eos=split_at_eos,
            tokenizer_name=tokenizer_name,
        )
    if as_json:
        show_json(done.model_dump(mode="json"))
        return
    rows = [
        (
            s.set,
            s.split,
            "all lanes" if s.name == "all" else s.name,
            f"{s.weight:.4g}" if s.weight else "",
            *sizes,
        )
        for s in done.streams
        for sizes in [(s.sequences, s.tokens, s.trained_tokens)]
    ]
    unit = "records" if as_records else "sequences"
    show_table(["set", "split", "lane", "weight", unit, "tokens", "trained tokens"], rows)
    if done.seed is not None:
        show()
        shares = [
            (f"{s.set}/{lane}", f"{share.tokens / s.tokens:.2%}", share.tokens, f"{share.epochs:,.2f}")
            for s in done.streams
            if s.split == "train" and s.weight is None
            for lane, share in s.lanes.items()
        ]
        show_table(["lane in training", "share", "tokens", "epochs"], shares)
    show_notes(list(done.warnings))
    show(f"{shown_url(target) if is_url(target) else target} is ready.", "bold")
