"""The `shardmill` command. Start-up is much of a small build, so it is spared what it does not need."""

import atexit
import gc
import os
import sys


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no matrix is multiplied
    # Finding pydantic's plugins reads every package's metadata.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(500_000)  # imports make many objects, and little garbage
    statuses: list[int] = []
    if sys.argv[1:2] == ["build"]:
        atexit.register(_leave_at_once, statuses)  # first, so that it runs after every other
        from shardmill.tokenizing.preload import preload_tokenizer

        preload_tokenizer(sys.argv[2:])
    from shardmill.cli.app import run

    try:
        run()
    except SystemExit as leaving:
        if isinstance(leaving.code, int):
            statuses.append(leaving.code)
        raise
    finally:
        gc.freeze()  # or the interpreter would collect them all on its way out


def _leave_at_once(statuses: list[int]) -> None:
    """Freeing the modules and the tokenizer, object by object, would take a twentieth of a small build."""
    if statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(statuses[0])


if __name__ == "__main__":
    main()
