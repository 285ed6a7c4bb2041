"""The entry points of the `vramq` and `submit` commands."""

import gc
import os
import sys


def main(*leading: str) -> None:
    _put_users_modules_last()
    # Garbage collection during imports, and again at exit, slows a short command.
    gc.set_threshold(50_000)
    try:
        from vramq import cli

        cli.main([*leading, *sys.argv[1:]])
    except KeyboardInterrupt:
        # Ctrl-C was pressed during the imports, before cli.main could catch it.
        sys.exit(130)
    finally:
        gc.freeze()


def submit() -> None:
    main("submit")


def _put_users_modules_last() -> None:
    """Reorders sys.path, so that a user's `click.py` or `redis.py` cannot shadow a library."""
    ours = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    theirs = {os.path.realpath(entry) for entry in entries if entry or len(entries) > 1}
    if not getattr(sys.flags, "safe_path", False):
        # The first entry is the script's folder, or under `python -m` the current one.
        theirs.add(os.path.realpath(sys.path[0]))
    sys.path.sort(key=lambda entry: os.path.realpath(entry) in theirs - {ours})


if __name__ == "__main__":
    main()
