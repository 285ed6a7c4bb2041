"""Builds the requests of a submission, with the caller's folder, environment and limits."""

import functools
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from vramq.broker import sources
from vramq.broker.errors import InputError
from vramq.broker.options import SWEEP_OPTIONS, Options
from vramq.broker.specs import Call, Spec
from vramq.broker.text import quoted
from vramq.client import command_lines, sweeps
from vramq.client.command_lines import portable
from vramq.client.surroundings import Surroundings, checked_variables
from vramq.service.models import MOST_JOBS, JobRequest

_MOST_REMEMBERED = 5000
_LARGEST_CALL = 16 << 20
# The repr of these types identifies their value, so it can be the key of a cache.
_PLAIN_TYPES = {str, int, float, bool, type(None)}


class RequestBuilder:
    """One builder serves one submission, so that the caller's surroundings are read only once."""

    def __init__(self, *, is_local: bool = True, passes_on: Container[str] | None = None) -> None:
        """Unless `is_local`, the jobs' folders and programs need not exist on this machine.

        `passes_on` has the names of the caller's variables that the jobs get, if not all of them.
        """
        self._surroundings = Surroundings(is_local=is_local, passes_on=passes_on)
        self._is_local = is_local
        self.warnings: list[str] = []
        """Warnings about the input that was read, such as a job file."""
        self._snapshot = functools.cache(sources.snapshot)
        self._digests = functools.cache(sources.digests)
        self._options: dict[str, Options] = {}
        self._spec_fields: dict[int, tuple[Options, dict[str, Any]]] = {}

    def build(
        self, command: object, given: Mapping[str, Any], origin: str = ""
    ) -> list[JobRequest]:
        """Returns one job, or the jobs of a sweep."""
        return list(self.stream(command, given, origin)[1])

    def stream(
        self, command: object, given: Mapping[str, Any], origin: str = ""
    ) -> tuple[int, Iterable[JobRequest]]:
        """Returns the number of jobs, and the jobs. Those of a sweep are made as they are read."""
        if not sweeps.is_sweep(given):
            options = {name: given[name] for name in given if name not in SWEEP_OPTIONS}
            return 1, [self.command(command, self._parse(options), origin)]
        return sweeps.expand(command, given, self._sweep_job, self.warnings.append, origin)

    def build_each(self, given: Sequence[object]) -> list[JobRequest]:
        """Returns the jobs of all items. Each item is a dict of "command" and options."""
        jobs: list[JobRequest] = []
        for position, job in enumerate(given):
            if len(jobs) + len(given) - position > MOST_JOBS:
                raise InputError(f"The submission has over {MOST_JOBS:,} jobs. Split it.")
            origin = f"jobs[{position}]"
            try:
                if not isinstance(job, Mapping) or not ("command" in job or "file" in job):
                    raise InputError('it needs a command, as in {"command": ["true"]}.')
                options = dict(job)
                jobs += self.build(options.pop("command", None), options, origin)
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
        return jobs

    def command(self, command: object, options: Options, origin: str = "") -> JobRequest:
        words = self._surroundings.command(command, options)
        spec = Spec(command=words, **self._fields_of_spec(options))
        return self._request(spec, options, origin)

    def script(self, text: str, command: Sequence[str], options: Options) -> JobRequest:
        """Returns a job that runs a script, given as JSON, in place of the command's first word."""
        words = command_lines.as_words(command)
        command_lines.check_size(words)
        spec = Spec(command=[*map(portable, words)], **self._fields_of_spec(options))
        return self._request(spec, options)._replace(script=text)

    def call(
        self,
        function: Callable[..., Any] | str,
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
        options: Options,
    ) -> JobRequest:
        name = _importable_name(function)
        if options.shell:
            raise InputError("Only commands take `shell`. Leave it out of a call.")
        plain_args, plain_kwargs = json.loads(encoded_arguments(args, kwargs))
        import_path = [os.path.abspath(entry) for entry in sys.path]
        call = Call(function=name, args=plain_args, kwargs=plain_kwargs, import_path=import_path)
        return self.of_call(call, options)

    def of_call(self, call: Call, options: Options, python: str | None = None) -> JobRequest:
        if options.tasks:
            raise InputError("Only commands take `tasks`. Leave it out of a call.")
        spec = Spec(command=[python or sys.executable], call=call, **self._fields_of_spec(options))
        return self._request(spec, options)

    def _sweep_job(
        self, command: list[str], given: Mapping[str, Any], variables: Mapping[str, str]
    ) -> JobRequest:
        """Builds one job of a sweep. It gets `variables`, unless --env sets them."""
        job = self.command(command, self._parse(given))
        update: dict[str, Any] = {
            "env": checked_variables({**variables, **job.options.env}, job.environment)
        }
        if not job.snapshot:
            # With these, the job can note at its start whether its code has changed.
            update["root"], digests = self._digests(job.spec.cwd)
            job = job._replace(sources=digests)
        return job._replace(spec=job.spec.model_copy(update=update))

    def _parse(self, given: Mapping[str, Any]) -> Options:
        """Parses options. Equal options are checked only once, and give the same object."""
        items = (item for v in given.values() for item in (v if type(v) is tuple else [v]))
        if not _PLAIN_TYPES.issuperset(map(type, items)):
            return Options.parse(given, is_local=self._is_local)
        key = repr(given)
        if key not in self._options:
            self._options[key] = Options.parse(given, is_local=self._is_local)
        return self._options[key]

    def _request(self, spec: Spec, options: Options, origin: str = "") -> JobRequest:
        environment = self._surroundings.environment(options)
        snapshot = (
            self._snapshot(self._surroundings.folder(options))[1] if options.snapshot else None
        )
        return JobRequest(spec, options, environment, snapshot, origin=origin)

    def _fields_of_spec(self, options: Options) -> dict[str, Any]:
        """Returns every field but the command. Jobs with the same options share the result."""
        if id(options) not in self._spec_fields:
            fields = self._surroundings.spec_fields(options)
            if options.snapshot:
                fields["root"] = self._snapshot(self._surroundings.folder(options))[0]
            if len(self._spec_fields) >= _MOST_REMEMBERED:
                self._spec_fields.clear()
                self._options.clear()
            # The options are kept too, so that no other object can get their id.
            self._spec_fields[id(options)] = options, fields
        return self._spec_fields[id(options)][1]


def encoded_arguments(args: Iterable[Any], kwargs: Mapping[str, Any]) -> str:
    if isinstance(args, str | bytes | Mapping) or not isinstance(args, Iterable):
        raise InputError("args holds the function's arguments. Wrap it in a list: args=[value].")
    try:
        text = json.dumps([list(args), dict(kwargs)])
    except (TypeError, ValueError) as error:
        raise InputError(f"Arguments must be JSON: {error}. Pass lists and dicts.") from None
    if len(text) > _LARGEST_CALL:
        raise InputError("The arguments are over 16 MiB. Pass the path of a file instead.")
    return text


def _importable_name(function: object) -> str:
    if isinstance(function, str):
        if not re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", function):
            raise InputError(
                f"{quoted(function)} does not name a function. Write it as module:name."
            )
        return function
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    try:
        importable = module != "__main__" and pkgutil.resolve_name(f"{module}:{name}") == function
    except (ImportError, AttributeError, ValueError):
        importable = False
    if not importable:
        raise InputError(
            f"{quoted(name or function)} cannot be imported by a job. Define it at the top level "
            "of a module other than the running script, and import it from there."
        )
    return f"{module}:{name}"
