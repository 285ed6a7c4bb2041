"""Runs one call: `python -P runner.py CALL_FILE RESULT_FILE`.

It is started by path under the submitter's interpreter, which may lack vramq, so it uses only the
standard library.
"""

import json
import pkgutil
import sys
import traceback
from collections.abc import Coroutine

LARGEST_RESULT = 16 << 20


def _run(call_file: str) -> str:
    with open(call_file, encoding="utf-8") as file:
        call = json.load(file)
    sys.path[:] = call["import_path"]
    del sys.argv[1:]
    value = pkgutil.resolve_name(call["function"])(*call["args"], **call["kwargs"])
    if isinstance(value, Coroutine):
        import asyncio

        value = asyncio.run(value)
    try:
        result = json.dumps(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The result must be JSON: {error}. Return lists and dicts.") from None
    if len(result) > LARGEST_RESULT:
        raise ValueError("The result is over 16 MiB. Write it to a file, and return the path.")
    return result


def main(call_file: str, result_file: str) -> int:
    """Leaves the result in the file, or else the exception's last line."""
    try:
        text, status = _run(call_file), 0
    except Exception as error:
        traceback.print_exc()
        text, status = f"{type(error).__name__}: {error}", 1
    with open(result_file, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
