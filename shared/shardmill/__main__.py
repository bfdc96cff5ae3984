"""The `shardmill` command. Start-up is much of a small build, so it is spared what it does not need."""

import gc
import os


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no matrix is multiplied
    # Finding pydantic's plugins reads every package's metadata.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(500_000)  # imports make many objects, and little garbage
    from shardmill.cli.app import run

    try:
        run()
    finally:
        gc.freeze()  # or the interpreter would collect them all on its way out


if __name__ == "__main__":
    main()
