"""Pickles and sends an Executor's calls, and fetches and unpickles their results.

A call is two payloads. The first has the function and the objects that several calls share, and so
is sent once. The second has the call's own arguments, in which each object of the first is a
position. Positions count through the list of shared objects, and then through the pickle's memo.

The first payload may end with a second pickle, which has the script's other classes by name, and
the positions that they use. A job loads one only if it meets the name, as in a checkpoint.
"""

import base64
import contextlib
import functools
import io
import json
import linecache
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import cloudpickle

from vramq.broker.errors import InputError, JobError, patiently
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import (
    LARGEST_PAYLOAD,
)
from vramq.broker.text import summary
from vramq.service import Service
from vramq.submission import payloads

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

PYTHON = "{}.{}".format(*sys.version_info)
# A transfer waits this long for a daemon that restarts.
_PATIENCE_S = 30
_TOO_SMALL_TO_SHARE = {int, float, bool, type(None)}
_LARGEST_OTHER_CLASS = 256 << 10
_CACHED_FUNCTION = type(functools.cache(len))
# It may take long to find that a class is too large to send along, so that is done only once.
_left_behind: weakref.WeakSet[type] = weakref.WeakSet()
_FRAME_WITHOUT_SOURCE = re.compile(r'(?m)^  File "([^<"].*)", line ([0-9]+), in .*\n(?!    )')


class RemoteTraceback(Exception):  # noqa: N818
    """The `__cause__` of an exception from a job. Its text is the traceback in that job."""


class _Buffer(io.BytesIO):
    limit = LARGEST_PAYLOAD

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > self.limit:
            raise InputError("The call's data is over 2 GiB. Pass the path of a file instead.")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, limit: int = LARGEST_PAYLOAD) -> None:
        self.buffer = _Buffer()
        self.buffer.limit = limit
        super().__init__(self.buffer)

    def add(self, value: object) -> _Buffer:
        try:
            self.dump(value)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The function or an argument cannot be pickled ({summary(error)}). Make that "
                "object inside the function, and check the global variables that the function uses."
            ) from error
        return self.buffer

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle drops the name of the code's file, which tracebacks need.
            make, fields = self.dispatch_table[CodeType](obj)
            return make, tuple(obj.co_filename if f == "<dynamic-code>" else f for f in fields)
        if type(obj) is _CACHED_FUNCTION and obj.__module__ == "__main__":
            # It would be sent by its name, which the job does not have.
            cached: Any = obj
            return functools.lru_cache(**cached.cache_parameters()), (cached.__wrapped__,)
        reduced = super().reducer_override(obj)
        if _is_scripts_class(obj) and "<" not in obj.__qualname__:
            # cloudpickle drops this too, and the job's own pickles name a nested class by it.
            attributes, _ = reduced[2]
            attributes["__qualname__"] = obj.__qualname__
        return reduced


class _ReferringPickler(_Pickler):
    """Writes a position in place of each object that has one."""

    def __init__(
        self, position_of: Callable[[object], int | None], limit: int = LARGEST_PAYLOAD
    ) -> None:
        self._position_of = position_of
        super().__init__(limit)

    def persistent_id(self, obj: object) -> int | None:
        return self._position_of(obj)


def dumps(function: Callable[..., Any], calls: Sequence[Arguments]) -> Iterator[memoryview]:
    """Yields the shared payload, and then each call's own."""
    shared = [*_shared_objects(calls).values()] if len(calls) > 1 else []
    first = _Pickler()
    buffer = first.add((function, shared))
    # Listing what the arguments use of the function would make this payload differ between calls.
    memo = first.memo.copy()

    used: set[int] = set()

    def position_of(obj: object) -> int | None:
        if id(obj) not in memo:
            return None
        position: int = len(shared) + memo[id(obj)][0]
        used.add(position)
        return position

    def dump_later(value: object, limit: int = LARGEST_PAYLOAD) -> _Buffer:
        pickler = _ReferringPickler(position_of, limit)
        # With this, the functions of one module still share their global variables.
        pickler.globals_ref = first.globals_ref.copy()
        return pickler.add(value)

    other_classes = {}
    for cls in [*vars(sys.modules["__main__"]).values()]:
        if _is_scripts_class(cls) and id(cls) not in memo and cls not in _left_behind:
            try:
                other_classes[cls.__qualname__] = dump_later(cls, _LARGEST_OTHER_CLASS).getvalue()
            except InputError:
                _left_behind.add(cls)
    if other_classes:
        pickle.dump((other_classes, sorted(used)), buffer)
    yield buffer.getbuffer()
    for call in calls:
        yield dump_later(call).getbuffer()


def _is_scripts_class(obj: object) -> bool:
    return issubclass(type(obj), type) and obj.__module__ == "__main__"


def _shared_objects(calls: Sequence[Arguments]) -> dict[int, object]:
    """Returns, by id, the objects that more than one call holds, at any depth."""
    # The objects are kept here too, so that no later one can get the id of a temporary one.
    first_seen: dict[int, tuple[int, object]] = {}
    shared: dict[int, object] = {}

    def note(number: int, obj: object) -> int | None:
        if type(obj) in _TOO_SMALL_TO_SHARE:
            return None
        if first_seen.setdefault(id(obj), (number, obj))[0] == number:
            return None
        shared[id(obj)] = obj
        return 0

    for number, call in enumerate(calls):
        _ReferringPickler(functools.partial(note, number)).add(call)
    return shared


def send(service: Service, data: memoryview, host: str) -> str:
    return payloads.send(service, lambda size, at: data[at : at + size], len(data), host)


def outcome(service: Service, job: JobRecord, owner: str | None) -> tuple[Any, Exception | None]:
    """Returns what the function of an ended job returned, or else the exception to raise."""
    file = _fetch(service, job.id, owner) if job.state in ("complete", "failed") else io.BytesIO()
    line = file.readline()
    header = json.loads(line) if line.endswith(b"\n") else {}
    if job.state == "complete":
        if not header:
            return None, JobError(f"Job {job.id} exited before its function had returned.")
        return _load(file, job.id, header["python"]), None
    error: Exception = job.error()
    if "traceback" in header:
        text = _FRAME_WITHOUT_SOURCE.sub(_with_source, header["traceback"])
        cause = RemoteTraceback(f"{error}\n\n{text}")
        # If the exception cannot be rebuilt here, its traceback still says what it was.
        with contextlib.suppress(JobError):
            error = _load(file, job.id, header["python"])
        # A plain assignment fails if the exception is a frozen dataclass.
        object.__setattr__(error, "__cause__", cause)
    return None, error


def _fetch(service: Service, job_id: int, owner: str | None) -> io.BytesIO:
    file, size = io.BytesIO(), 1
    while file.tell() < size:
        read = functools.partial(service.pickled_result, job_id, file.tell(), owner)
        size, data = patiently(read, _PATIENCE_S)
        file.write(base64.b64decode(data))
    file.seek(0)
    return file


def _load(file: io.BytesIO, job_id: int, python: str) -> Any:
    known = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # Plain data loads in any version, but bytecode may crash another.
            if python != PYTHON and module.startswith("cloudpickle"):
                raise ValueError(f"it holds code of Python {python}, and this is Python {PYTHON}")
            found = super().find_class(module, name)
            if name == "_class_setstate":
                # A class of this process must keep its own methods. Those from the job would see
                # the global variables as they were when the call was sent.
                return lambda cls, state: cls if cls in known else found(cls, state)
            return found

    try:
        return Unpickler(file).load()
    except (Exception, SystemExit) as error:
        raise JobError(
            f"The result of job {job_id} cannot be unpickled here ({summary(error)}). Use the same "
            "Python and packages as the job, and return tensors with .cpu()."
        ) from error


def _with_source(frame: re.Match[str]) -> str:
    """Adds the line of a notebook's cell, whose source only the notebook has."""
    source = linecache.getline(frame[1], int(frame[2])) if frame[1] in linecache.cache else ""
    return f"{frame[0]}    {source.strip()}\n" if source else frame[0]
