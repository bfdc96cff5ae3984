"""`shardmill trace`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from shardmill.base.display import printable
from shardmill.base.errors import ShardmillError
from shardmill.base.numbers import MISSHAPEN
from shardmill.base.terminal import show, show_json, show_parts, show_table, width
from shardmill.cli import JsonOption, local_folder
from shardmill.reader import Batches, OpenSet, open_set
from shardmill.reader.files import read_json
from shardmill.reader.state import NOT_A_STATE, arguments_of
from shardmill.reader.trace import TracedDocument
from shardmill.recipe.publish import is_url


def trace(
    folder: Annotated[
        str, typer.Argument(help="A release's folder, name in out/ or URL, or one set's folder.")
    ],
    step: Annotated[
        int | None, typer.Option(min=0, help="Show this step's documents. The first is 0.")
    ] = None,
    record: Annotated[
        str | None, typer.Option(metavar="FILE:LINE", help="Show the steps that read this record.")
    ] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="One rank's rows in a step.")] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="The ranks.", show_default="1")] = None,
    seed: Annotated[int | None, typer.Option(help="The reader's seed.", show_default="0")] = None,
    seq_len: Annotated[
        int | None, typer.Option(min=1, help="The window of a `flat` set.", show_default="the recipe's")
    ] = None,
    no_shift: Annotated[bool, typer.Option("--no-shift", help="The run passed `shift=False`.")] = False,
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The run's saved state as JSON, in place of those five options. A run that changed its sizes, "
            "data or weights needs it.",
        ),
    ] = None,
    set_name: Annotated[
        str | None, typer.Option("--set", metavar="NAME", help="The set, where the folder has several.")
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="At a URL, the release that the run read.", show_default="the newest")
    ] = None,
    rank: Annotated[int | None, typer.Option(min=0, help="Show only this rank.")] = None,
    until: Annotated[
        int | None,
        typer.Option(min=0, help="With --record, search the steps before this.", show_default="one epoch"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the documents that a training step reads, or the steps that read a record."""
    if (step is None) == (record is None):
        raise ShardmillError("Give either --step N or --record FILE:LINE.")
    if until is not None and record is None:
        raise ShardmillError("--until goes with --record.")
    options = {"batch_size": batch_size, "world_size": world_size, "seed": seed, "seq_len": seq_len}
    given = {key: value for key, value in options.items() if value is not None}
    data = open_set(folder if is_url(folder) else local_folder(Path(folder)), set_name, revision=revision)
    batches = _batches(data, given | ({"shift": False} if no_shift else {}), state)
    if step is not None:
        documents = batches.trace(step, rank)
    elif found := re.fullmatch(r"(.+):(\d{1,18})", record or "", re.DOTALL):
        documents = [
            each for each in batches.steps_of(found[1], int(found[2]), until) if rank in (None, each["rank"])
        ]
    else:
        raise ShardmillError(f"--record takes FILE:LINE, such as part-1.jsonl:12, not {json.dumps(record)}.")
    if as_json:
        show_json({"documents": documents})
    elif step is not None:
        _show_step(documents)
    else:
        _show_record(documents)


def _batches(data: OpenSet, given: dict[str, Any], path: Path | None) -> Batches:
    if path is None:
        if "batch_size" not in given:
            raise ShardmillError("Give the run's --batch-size, or its --state.")
        return data.batches(**given)
    if given:
        raise ShardmillError("The state holds the run's sizes and seed, so give no other option for them.")
    try:
        state = read_json(path)
        batches = data.batches(**arguments_of(state))
    except MISSHAPEN:
        raise ShardmillError(
            f"{path}: {NOT_A_STATE} Write it with `json.dump(batches.state_dict(), file)`."
        ) from None
    batches.load_state_dict(state)
    return batches


def _show_step(documents: list[TracedDocument]) -> None:
    window = None
    for each in documents:
        if window != (each["rank"], each["row"]):
            if window:
                show()
            show(f"Step {each['step']:,}, rank {each['rank']}, row {each['row']}", "bold")
            window = each["rank"], each["row"]
        _show_document(each)


def _show_record(documents: list[TracedDocument]) -> None:
    if not documents:
        show(
            "None of those steps reads it. It may be in the validation split, in a lane or a part that is not "
            "trained on, or dropped: `shardmill why` tells. --until searches further."
        )
        return
    for each in {each["source"]: each for each in reversed(documents)}.values():
        _show_document(each, facts=False)
    show()
    keys = ("step", "rank", "row", "lane", "source", "tokens", "trained_tokens")
    header = [key.removesuffix("_tokens") for key in keys]
    show_table(header, [[dict(each)[key] for key in keys] for each in documents])


def _show_document(document: TracedDocument, facts: bool = True) -> None:
    """Its origin, and both ends of its text on one line."""
    source = "" if document["source"] == document["lane"] else f"{document['source']}: "
    part = "" if document["whole"] else ", part of a longer document"
    counts = f"  {document['trained_tokens']:,} of {document['tokens']:,} tokens trained{part}" * facts
    where = document["where"].replace("\n", "\\n")
    show_parts((f"  {document['lane']}", "bold"), (f"  {source}{where}", None), (counts, "dim"))
    text = printable(document["text"] or "").replace("\n", "↵")
    half = width() // 2 - 4
    shown = text if len(text) <= 2 * half + 3 else f"{text[:half]} … {text[-half:]}"
    show_parts(("  │ ", "dim"), (shown, None))
