"""The entry points of the `vramq` and `submit` commands."""

import contextlib
import gc
import os
import sys


def main(*leading: str) -> None:
    _hide_notify_address()
    _put_users_modules_last()
    # Garbage collection during imports, and again at exit, slows a short command.
    # A daemon sets a lower threshold again.
    gc.set_threshold(500_000)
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


def _hide_notify_address() -> None:
    """Overwrites the address of --notify in what `ps` shows. Python has its own copy."""
    if not any(word.partition("=")[0] == "--notify" for word in sys.argv):
        return
    import re

    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
        with open("/proc/self/stat", "rb") as stat:
            # These are arg_start and arg_end, which proc(5) numbers 48 and 49.
            start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])
        words = os.pread(memory.fileno(), end - start, start)
        for address in re.finditer(rb"(?<=\0--notify[\0=])[^\0]+", words):
            os.pwrite(memory.fileno(), b"*" * len(address[0]), start + address.start())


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
