"""Pickles and sends an Executor's calls, and fetches and unpickles their results.

A call is two payloads. The first has the function and the objects that several calls share, and so
is sent once. The second has the call's own arguments, in which each shared object is a position.
"""

import base64
import contextlib
import functools
import hashlib
import io
import json
import linecache
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import cloudpickle

from vramq.broker.errors import InputError, JobError, patiently
from vramq.broker.jobs import JobRecord
from vramq.broker.payloads import CHUNK_BYTES, LARGEST, LARGEST_INLINE, Payload
from vramq.broker.text import summary
from vramq.service import Service

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

PYTHON = "{}.{}".format(*sys.version_info)
# A transfer waits this long for a daemon that restarts.
_PATIENCE_S = 30
_TOO_SMALL_TO_SHARE = {int, float, bool, type(None)}
_FRAME_WITHOUT_SOURCE = re.compile(r'(?m)^  File "([^<"].*)", line ([0-9]+), in .*\n(?!    )')


class RemoteTraceback(Exception):  # noqa: N818
    """The `__cause__` of an exception from a job. Its text is the traceback in that job."""


class _Buffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST:
            raise InputError("The call's data is over 2 GiB. Pass the path of a file instead.")
        return super().write(data)


def dumps(function: Callable[..., Any], calls: Sequence[Arguments]) -> Iterator[memoryview]:
    """Yields the shared pickle, and then each call's own."""
    shared = _shared_objects(calls) if len(calls) > 1 else {}
    positions = {key: position for position, key in enumerate(shared)}
    yield _dump((function, [*shared.values()]))
    for call in calls:
        yield _dump(call, (lambda obj: positions.get(id(obj))) if shared else None)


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
        _dump(call, functools.partial(note, number))
    return shared


def _dump(value: object, position_of: Callable[[object], int | None] | None = None) -> memoryview:
    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        if position_of:
            persistent_id = staticmethod(position_of)

        def reducer_override(self, obj: object) -> Any:
            if not isinstance(obj, CodeType):
                return super().reducer_override(obj)
            # cloudpickle drops the name of the code's file, which tracebacks need.
            make, fields = self.dispatch_table[CodeType](obj)
            return make, tuple(obj.co_filename if f == "<dynamic-code>" else f for f in fields)

    buffer = _Buffer()
    try:
        Pickler(buffer).dump(value)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The function or an argument cannot be pickled ({summary(error)}). Make that object "
            "inside the function, and check the global variables that the function uses."
        ) from error
    return buffer.getbuffer()


def send(service: Service, data: memoryview, host: str) -> str:
    """Returns a pickle's Payload. A large one is first uploaded, to that host if it is online."""
    if len(data) <= LARGEST_INLINE:
        return Payload(size=len(data), data=_text(data)).dumps()
    payload = Payload(size=len(data), host=host, key=hashlib.sha256(data).hexdigest())
    # The first request has no data, since the host may have it all from an earlier call.
    offset, chunk = 0, ""
    while offset < len(data):
        upload = functools.partial(service.upload, payload, offset, chunk)
        host, offset = patiently(upload, _PATIENCE_S)
        payload = payload.model_copy(update={"host": host})
        chunk = _text(data[offset : offset + CHUNK_BYTES])
    return payload.dumps()


def _text(data: memoryview) -> str:
    return base64.b64encode(data).decode()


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
