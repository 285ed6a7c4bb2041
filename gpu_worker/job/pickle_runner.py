"""Runs an Executor's call: `python pickle_runner.py CALL_FILE RESULT_FILE ARGUMENTS PICKLE_FILE`.

ARGUMENTS holds two pickles, as client/pickles.py writes them. PICKLE_FILE gets a line of JSON, and
then the pickle of what the function returned or raised. RESULT_FILE gets an exception's summary.
This runs under the job's interpreter, which needs cloudpickle but may lack vramq.
"""

import contextlib
import copyreg
import io
import itertools
import json
import os
import pickle
import sys
import traceback
from collections.abc import Coroutine, Mapping
from typing import Any

_LARGEST_RESULT = 2 << 30
_MOST_FIGURES = 100
_PYTHON = "{}.{}".format(*sys.version_info)


def main(call_file: str, result_file: str, arguments_file: str, pickle_file: str) -> int:
    with open(call_file, encoding="utf-8") as file:
        pickled = json.load(file)["pickled"]
    sys.path[:1] = pickled["import_path"]
    del sys.argv[1:]
    try:
        _check_interpreter(pickled["python"])
    except RuntimeError as error:
        print(error, file=sys.stderr)
        _write_text(result_file, str(error))
        return 1
    try:
        function, args, kwargs = _load(arguments_file)
        value = function(*args, **kwargs)
        if isinstance(value, Coroutine):
            import asyncio

            value = asyncio.run(value)
        _write_pickle(pickle_file, _dumps_result(value))
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            raise
        print(ending.code, file=sys.stderr)
        _write_text(result_file, f"SystemExit: {ending.code}")
        return 1
    except Exception as error:
        # The first frame is this function's own.
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        print(text, end="", file=sys.stderr)
        _write_text(result_file, f"{type(error).__name__}: {error}")
        _write_pickle(pickle_file, _dumps_error(error), traceback=text)
        return 1
    # A failure to report must not lose the result.
    with contextlib.suppress(Exception):
        _report(value)
    return 0


def _check_interpreter(submitters: str) -> None:
    # A pickled function is bytecode, which may crash another version.
    if submitters != _PYTHON:
        raise RuntimeError(
            f"it was pickled by Python {submitters}, but {sys.executable} on its host is Python "
            f"{_PYTHON}. Give the Executor a `python` of version {submitters}"
        )
    try:
        import cloudpickle  # noqa: F401
    except ImportError:
        raise RuntimeError(f"{sys.executable} lacks cloudpickle. Install it there") from None


def _load(arguments_file: str) -> tuple[Any, Any, Any]:
    with open(arguments_file, "rb") as file:
        function, shared = pickle.load(file)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, position: int) -> Any:
                return shared[position]

        args, kwargs = Unpickler(file).load()
    # The copy would otherwise take up the disk for as long as the job runs.
    os.truncate(arguments_file, 0)
    return function, args, kwargs


def _dumps_result(value: object) -> bytes:
    import cloudpickle

    try:
        data: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(f"The result cannot be pickled: {error}. Return plain data.") from None
    if len(data) > _LARGEST_RESULT:
        raise ValueError("The result is over 2 GiB. Write it to a file, and return the path.")
    return data


def _dumps_error(error: Exception) -> bytes:
    """Returns a pickle that is known to load, or nothing."""
    import cloudpickle

    class WithoutInit(cloudpickle.Pickler):  # type: ignore[misc]
        """Pickle calls an exception's class with its `args`, which many classes do not take."""

        def reducer_override(self, obj: object) -> Any:
            if obj is not error:
                return super().reducer_override(obj)
            new = copyreg.__newobj__  # type: ignore[attr-defined]
            return new, (type(error), *error.args), vars(error)

    for pickler in (cloudpickle.Pickler, WithoutInit):
        with contextlib.suppress(Exception), io.BytesIO() as file:
            pickler(file).dump(error)
            if str(pickle.loads(file.getvalue())) == str(error) or pickler is WithoutInit:
                return file.getvalue()
    return b""


def _report(value: object) -> None:
    """Reports a returned number, or the plain values of a returned dict, for `vramq results`."""
    named: Mapping[Any, Any] = value if isinstance(value, Mapping) else {"result": value}
    figures = {}
    for name, item in itertools.islice(named.items(), _MOST_FIGURES):
        plain = item.item() if getattr(item, "ndim", None) == 0 else item
        if isinstance(plain, int | float | str):
            figures[str(name)] = plain[:1000] if isinstance(plain, str) else plain
    with open(os.environ["VRAMQ_REPORT"], "a", encoding="utf-8") as file:
        file.write(json.dumps(figures) + "\n")


def _write_pickle(path: str, data: bytes, **header: str) -> None:
    with open(path, "wb") as file:
        file.write(json.dumps({"python": _PYTHON, **header}).encode() + b"\n")
        file.write(data)


def _write_text(path: str, text: str) -> None:
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
