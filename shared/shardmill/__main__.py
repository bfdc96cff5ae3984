"""The `shardmill` command. Start-up is much of a small build, so it is spared what it does not need."""

import atexit
import gc
import os
import sys

from shardmill.base.exiting import exiting_on_errors


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no matrix is multiplied
    # Finding pydantic's plugins reads every package's metadata.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(500_000)  # imports make many objects, and little garbage
    statuses: list[int] = []
    if sys.argv[1:2] == ["build"]:
        atexit.register(_leave_at_once, statuses)  # first, so that it runs after every other
    try:
        with exiting_on_errors():
            _run(sys.argv[1:])
    except ModuleNotFoundError as error:
        sys.exit(f"error: The commands need a full install of Shardmill, and this one lacks `{error.name}`.")
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            statuses.append(leaving.code)
        raise
    finally:
        gc.freeze()  # or the interpreter would collect them all on its way out


def _run(arguments: list[str]) -> None:
    if arguments[:1] == ["build"]:
        from shardmill.tokenizing.preload import preload_tokenizer

        preload_tokenizer(arguments[1:])
    match arguments:
        # The usual command needs no parser, whose import is a tenth of a small build.
        case ["build", recipe] | ["build", recipe, "--json"] if not recipe.startswith("-"):
            from shardmill.api.command import build_and_show

            sys.exit(build_and_show(recipe, as_json="--json" in arguments))
    from shardmill.cli.app import run

    run()


def _leave_at_once(statuses: list[int]) -> None:
    """Freeing the modules and the tokenizer, object by object, would take a twentieth of a small build."""
    if statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


if __name__ == "__main__":
    main()
