"""Loads an Executor's call, and pickles its outcome. client/pickles.py is the other side.

The runner loads this by path, under the job's interpreter, which needs cloudpickle.
"""

import contextlib
import copyreg
import functools
import io
import json
import os
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

_LARGEST_RESULT = 2 << 30
_PYTHON = "{}.{}".format(*sys.version_info)
_DEFINITIONS = type, FunctionType, type(functools.cache(len))
_FOLDER = os.path.dirname(os.path.realpath(__file__))


def open_call(arguments_file: str) -> tuple[Any, Any, Any]:
    """Returns the function and its arguments. The file lists those of the call's two payloads."""
    # The script's names get a module of their own. multiprocessing runs that module's file in each
    # process that it spawns, and the script itself would submit its calls again.
    sys.modules["__main__"] = ModuleType("__main__")
    sys.modules["__main__"].__file__ = f"{_FOLDER}/spawned_main.py"
    os.environ["VRAMQ_ARGUMENTS"] = arguments_file
    return load(arguments_file)


def interpreter_problem(submitters: str) -> str | None:
    # A pickled function is bytecode, which may crash another version.
    if submitters != _PYTHON:
        return (
            f"it was pickled by Python {submitters}, but {sys.executable} on its host is Python "
            f"{_PYTHON}. Give the Executor a `python` of version {submitters}"
        )
    try:
        import cloudpickle  # noqa: F401
    except ImportError:
        return f"{sys.executable} lacks cloudpickle. Install it there"
    return None


def load(arguments_file: str) -> tuple[Any, Any, Any]:
    """Returns the call, and puts the script's names into `__main__`, where pickle seeks them."""
    with open(arguments_file, encoding="utf-8") as listing:
        shared_file, own_file = json.load(listing)
    with open(shared_file, "rb") as file:
        first = pickle.Unpickler(file)
        function, listed = first.load()
        other_classes: dict[str, bytes] = {}
        used_by_them: list[int] = []
        if file.peek(1):
            other_classes, used_by_them = pickle.load(file)
    shared = dict(enumerate([*listed, *first.memo.copy().values()]))

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return shared[position]

    with open(own_file, "rb") as file:
        second = Unpickler(file)
        args, kwargs = second.load()
    variables = _publish([*shared.values(), *second.memo.copy().values()])
    # The memo also holds the bytes from which each tensor was made, which would double the RAM.
    shared = {position: shared[position] for position in used_by_them}

    def load_class(name: str) -> Any:
        if name not in other_classes:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        # Its methods bring the global variables as they were sent, and the call may have set some.
        current = variables.copy()
        unpickler = Unpickler(io.BytesIO(other_classes[name]))
        found = unpickler.load()
        variables.update(current)
        _publish(unpickler.memo.copy().values())
        return found

    vars(sys.modules["__main__"])["__getattr__"] = load_class
    return function, args, kwargs


def _publish(objects: Iterable[Any]) -> dict[str, Any]:
    """Adds the script's functions and classes to `__main__`. Returns their global variables."""
    names, variables = vars(sys.modules["__main__"]), {}
    defined = [obj for obj in objects if issubclass(type(obj), _DEFINITIONS)]
    for obj in defined:
        if type(obj) is FunctionType and obj.__globals__.get("__name__") == "__main__":
            variables = obj.__globals__
    # A decorated function has the name of the one that it wraps, so what the script bound wins.
    for name, value in variables.items():
        if not name.startswith("__"):
            names.setdefault(name, value)
    for obj in defined:
        if obj.__module__ == "__main__" and obj.__qualname__.isidentifier():
            names.setdefault(obj.__qualname__, obj)
    return variables


def dumps_result(value: object) -> bytes:
    import cloudpickle

    try:
        data: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise TypeError(f"The result cannot be pickled: {error}. Return plain data.") from None
    if len(data) > _LARGEST_RESULT:
        raise ValueError("The result is over 2 GiB. Write it to a file, and return the path.")
    return data


def dumps_error(error: Exception) -> bytes:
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


def header(**fields: str) -> bytes:
    """Returns the line of JSON that goes before a pickled outcome."""
    return json.dumps({"python": _PYTHON, **fields}).encode() + b"\n"
