"""Defines `vramq.Executor`, which runs any Python function as a job."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import inspect
import itertools
import numbers
import operator
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from vramq.broker.config.options import OPTIONS, Options
from vramq.broker.errors import Error, InputError
from vramq.broker.host import credentials
from vramq.broker.model.specs import Call, Pickled
from vramq.broker.text import printable, quoted
from vramq.client import handles, pickles
from vramq.client.api import Client
from vramq.client.handles import JobFuture
from vramq.client.pickles import Arguments
from vramq.service.models import MOST_JOBS
from vramq.submission import sending
from vramq.submission.autostart import ensure_started
from vramq.submission.job_requests import RequestBuilder

_MOST_PARAMS = 100
_LONGEST_PARAM = 200
_LONGEST_LIST = 20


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
        self._upload: str | None = None

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> JobFuture:
        """Queues `fn(*args, **kwargs)` as a job. The future's `job` is that job."""
        return self._queue(fn, [(args, kwargs)], fn)[0]

    def map(
        self,
        fn: Callable[..., Any],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        **unknown: Any,
    ) -> Iterator[Any]:
        """Queues a job for each `chunksize` items, and yields the results in order.

        With `buffersize`, only so many jobs are ahead of the reader. Otherwise all are queued now.
        """
        if misplaced := min(unknown.keys() & OPTIONS.keys(), default=None):
            raise InputError(f"`{misplaced}` is an option of the jobs. Give it to Executor(...).")
        if unknown:
            raise TypeError(f"map() got an unexpected keyword argument {quoted(min(unknown))}")
        if chunksize < 1:
            raise InputError("chunksize must be at least 1.")
        if buffersize is not None and operator.index(buffersize) < 1:
            raise InputError("buffersize must be at least 1, or None.")
        deadline = None if timeout is None else time.monotonic() + timeout
        items = zip(*iterables, strict=False)
        chunks = iter(lambda: [*itertools.islice(items, chunksize)], [])

        def run_chunk(*chunk: Sequence[Any]) -> list[Any]:
            return [fn(*args) for args in chunk]

        def queue(most: int) -> list[JobFuture]:
            calls: list[Arguments] = [
                (chunk if chunksize > 1 else chunk[0], {})
                for chunk in itertools.islice(chunks, min(most, MOST_JOBS + 1))
            ]
            if len(calls) > MOST_JOBS:
                raise InputError(f"The map has over {MOST_JOBS:,} jobs. Give a larger chunksize.")
            # A map that has no items left may be read after the shutdown.
            return self._queue(run_chunk if chunksize > 1 else fn, calls, fn) if calls else []

        self._check(fn)
        futures = deque(queue(buffersize or MOST_JOBS + 1))
        results = _results(futures, deadline, functools.partial(queue, 1) if buffersize else list)
        return _flattened(results) if chunksize > 1 else results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls. `cancel_futures` cancels the jobs that have not started."""
        with self._submitting:
            self._is_shut_down = True
        pending = self._pending.copy()
        if cancel_futures:
            handles.cancel_unstarted(pending)
        if wait:
            handles.wait_until_settled(pending)

    def _check(self, function: object) -> None:
        if not callable(function):
            raise InputError(f"{quoted(function)} is not a function. Pass one, and its arguments.")
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _queue(
        self, function: Callable[..., Any], calls: Sequence[Arguments], named: Callable[..., Any]
    ) -> list[JobFuture]:
        """Queues all of the calls or none. The jobs take their name from the function `named`."""
        service, settings = self._client._service, self._client._settings
        with self._submitting:
            self._check(named)
            ensure_started(settings)
            shared, *own = (
                pickles.send(service, data, settings.name)
                for data in pickles.dumps(function, calls)
            )
            builder = RequestBuilder(is_local=not settings.is_remote)
            request = builder.of_call(self._call(named), self._options, self._python)
            requests = [
                request._replace(
                    upload=self._upload,
                    payloads=(shared, text),
                    params=params_of(named, *call) if function is named else {},
                )
                for call, text in zip(calls, own, strict=True)
            ]
            # The folder is sent with the first call, so all calls run the same code.
            requests = [*sending.with_uploads(service, requests)]
            self._upload = requests[0].upload if requests else self._upload
            futures = handles.futures_of(service, self._client._submit(requests))
            self._pending.update(futures)
        for future in futures:
            future.add_done_callback(self._pending.discard)
        return futures

    def _call(self, function: object) -> Call:
        while isinstance(function, functools.partial):
            function = function.func
        name = getattr(function, "__name__", type(function).__name__).strip("<>")
        return Call(
            function=f"{getattr(function, '__module__', None)}:{name}",
            args=[],
            kwargs={},
            import_path=[],
            pickled=Pickled(python=pickles.PYTHON),
        )


def _results(
    futures: deque[JobFuture], deadline: float | None, queue_next: Callable[[], list[JobFuture]]
) -> Iterator[Any]:
    try:
        while futures:
            futures[0].result(None if deadline is None else deadline - time.monotonic())
            futures.extend(queue_next())
            yield futures.popleft().result()
    finally:
        with contextlib.suppress(Error):
            handles.cancel_unstarted(futures)


def _flattened(chunks: Iterator[list[Any]]) -> Iterator[Any]:
    """Unlike itertools.chain, a generator can be closed, which cancels the rest."""
    for chunk in chunks:
        yield from chunk


def params_of(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """Returns a call's plain arguments by name. A dict or a dataclass gives each of its items."""
    items = (
        item
        for name, value in _named(function, args, kwargs).items()
        for item in _items(name, value)
    )
    return {
        printable(str(name), _LONGEST_PARAM): printable(str(value), _LONGEST_PARAM)
        for name, value in itertools.islice(items, _MOST_PARAMS)
        if (_is_plain(value) or _is_short_list(value))
        and not credentials.is_secret(str(name), value)
    }


def _named(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Leaves out text that has no name of its own, since nothing tells that from a password."""
    try:
        signature = inspect.signature(function)
        named = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        unnamed = {f"arg{at}": value for at, value in enumerate(args) if not _has_text(value)}
        return unnamed | dict(kwargs)
    return {
        name: value
        for name, value in named.items()
        if not (
            signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL and _has_text(value)
        )
    }


def _items(name: str, value: Any) -> Iterable[tuple[object, object]]:
    items: Iterable[tuple[object, object]]
    if dataclasses.is_dataclass(type(value)):
        # A field is usually kept out of the repr because it is secret.
        fields = (each.name for each in dataclasses.fields(value) if each.repr)
        items = ((field, getattr(value, field, None)) for field in fields)
    elif isinstance(value, argparse.Namespace):
        items = vars(value).items()
    elif isinstance(value, Mapping):
        items = value.items()
    else:
        return [(name, value)]
    return [] if credentials.is_secret_name(name) else items


def _has_text(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(isinstance(item, str) for item in value[:_LONGEST_LIST])
    return isinstance(value, str)


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | numbers.Number | PurePath)


def _is_short_list(value: object) -> bool:
    is_short = isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST
    return is_short and all(map(_is_plain, value))  # type: ignore[call-overload]
