"""Defines `vramq.Executor`, which runs any Python function as a job."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import itertools
import numbers
import os
import re
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from vramq.broker.errors import Error, InputError
from vramq.broker.options import OPTIONS, Options
from vramq.broker.specs import Call, Pickled
from vramq.broker.text import printable, quoted
from vramq.client import job_futures, pickles
from vramq.client.api import Client
from vramq.client.autostart import ensure_started
from vramq.client.job_futures import JobFuture
from vramq.client.job_requests import RequestBuilder
from vramq.client.pickles import Arguments
from vramq.service.models import MOST_JOBS

_MOST_PARAMS = 100
_LONGEST_PARAM = 200
_LONGEST_LIST = 20
# Parameters show in listings, so arguments with names like these are left out of them.
_SECRET = re.compile(r"(?i)(.*_)?(token|secret|password|api_?key)")


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose calls are jobs, with the options that you give.

    The jobs form one group, whose name is in `group`. They go on if this process exits.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        url: str | None = None,
        python: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        """`max_workers` is `max_running`. `python` is the hosts' interpreter, if not this one."""
        self._client = Client(url)
        self._python = None if python is None else os.fspath(python)
        if max_workers is not None and not Options.accepts("max_running", max_workers):
            raise InputError("max_workers must be a whole number above zero, or None.")
        defaults = {"group": f"executor-{secrets.token_hex(3)}", "max_running": max_workers}
        given = defaults | {name: value for name, value in options.items() if value is not None}
        self._options = Options.parse(given, is_local=not self._client._settings.is_remote)
        if self._options.key or self._options.shell:
            refused = "key" if self._options.key else "shell"
            raise InputError(f"An Executor does not take `{refused}`. Remove it.")
        self.group: str = self._options.group or ""
        self._pending: set[JobFuture] = set()
        self._submitting = threading.RLock()
        self._is_shut_down = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> JobFuture:
        """Queues `fn(*args, **kwargs)` as a job. The future's `job` is that job."""
        return self._queue(fn, [(args, kwargs)], fn)[0]

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **later_options: Any,
    ) -> Iterator[Any]:
        """Queues a job for each `chunksize` items now, and yields the results in order."""
        if misplaced := min(later_options.keys() & OPTIONS.keys(), default=None):
            raise InputError(f"`{misplaced}` is an option of the jobs. Give it to Executor(...).")
        if later_options:
            return super().map(fn, *iterables, timeout=timeout, **later_options)
        if chunksize < 1:
            raise InputError("chunksize must be at least 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        most = MOST_JOBS * chunksize
        items = list(itertools.islice(zip(*iterables, strict=False), most + 1))
        if len(items) > most:
            raise InputError(f"The map has over {MOST_JOBS:,} jobs. Give a larger chunksize.")
        if chunksize == 1:
            return _results(deque(self._queue(fn, [(args, {}) for args in items], fn)), deadline)

        def run_chunk(*chunk: Sequence[Any]) -> list[Any]:
            return [fn(*args) for args in chunk]

        chunks: list[Arguments] = [
            (items[start : start + chunksize], {}) for start in range(0, len(items), chunksize)
        ]
        return _flattened(_results(deque(self._queue(run_chunk, chunks, fn)), deadline))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls. `cancel_futures` cancels the jobs that have not started."""
        with self._submitting:
            self._is_shut_down = True
        pending = self._pending.copy()
        if cancel_futures:
            job_futures.cancel_unstarted(pending)
        if wait:
            job_futures.wait_until_settled(pending)

    def _queue(
        self, function: Callable[..., Any], calls: Sequence[Arguments], named: Callable[..., Any]
    ) -> list[JobFuture]:
        """Queues all of the calls or none. The jobs take their name from the function `named`."""
        if not callable(named):
            raise InputError(f"{quoted(named)} is not a function. Pass one, and its arguments.")
        service, settings = self._client._service, self._client._settings
        with self._submitting:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not calls:
                return []
            ensure_started(settings)
            shared, *own = (
                pickles.send(service, data, settings.name)
                for data in pickles.dumps(function, calls)
            )
            request = RequestBuilder().of_call(self._call(named), self._options, self._python)
            requests = [
                request._replace(
                    payloads=(shared, text),
                    params=_params(named, *call) if function is named else {},
                )
                for call, text in zip(calls, own, strict=True)
            ]
            futures = job_futures.futures_of(service, self._client._submit(requests))
            self._pending.update(futures)
        for future in futures:
            future.add_done_callback(self._pending.discard)
        return futures

    def _call(self, function: object) -> Call:
        while isinstance(function, functools.partial):
            function = function.func
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        # Another interpreter has packages of its own, and needs only the job's folder.
        path = [""] if self._python else [os.path.abspath(entry) for entry in sys.path]
        return Call(
            function=f"{getattr(function, '__module__', None)}:{name}",
            args=[],
            kwargs={},
            import_path=[],
            pickled=Pickled(python=pickles.PYTHON, import_path=path),
        )


def _results(futures: deque[JobFuture], deadline: float | None) -> Iterator[Any]:
    try:
        while futures:
            futures[0].result(None if deadline is None else deadline - time.monotonic())
            yield futures.popleft().result()
    finally:
        with contextlib.suppress(Error):
            job_futures.cancel_unstarted(futures)


def _flattened(chunks: Iterator[list[Any]]) -> Iterator[Any]:
    """Unlike itertools.chain, a generator can be closed, which cancels the rest."""
    for chunk in chunks:
        yield from chunk


def _params(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """Returns a call's plain arguments by name. A dict or a dataclass gives each of its items."""
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        named = {f"arg{position}": value for position, value in enumerate(args)} | dict(kwargs)
    items = (item for name, value in named.items() for item in _items(name, value))
    return {
        printable(str(name), _LONGEST_PARAM): printable(str(value), _LONGEST_PARAM)
        for name, value in itertools.islice(items, _MOST_PARAMS)
        if (_is_plain(value) or _is_short_list(value)) and not _SECRET.fullmatch(str(name))
    }


def _items(name: str, value: Any) -> Iterable[tuple[object, object]]:
    if dataclasses.is_dataclass(type(value)):
        return ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    if isinstance(value, argparse.Namespace):
        return vars(value).items()
    return value.items() if isinstance(value, Mapping) else [(name, value)]


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | numbers.Number | PurePath)


def _is_short_list(value: object) -> bool:
    is_short = isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST
    return is_short and all(map(_is_plain, value))  # type: ignore[call-overload]
