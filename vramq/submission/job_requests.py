"""Builds the requests of a submission, with the caller's folder, environment and limits."""

import functools
import json
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from vramq.broker.config.options import SWEEP_OPTIONS, Options
from vramq.broker.errors import InputError, suggestion
from vramq.broker.host import limits, sources
from vramq.broker.host.images import is_pulled
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Call, GivenSpec
from vramq.broker.text import quoted
from vramq.service.models import MOST_JOBS, JobRequest
from vramq.submission import command_lines, sweeps
from vramq.submission.command_lines import LONGEST_ARGUMENT, in_shell, portable

_LARGEST_ENVIRONMENT = 1 << 20
_MOST_REMEMBERED = 5000
_LARGEST_CALL = 16 << 20
# The repr of these types identifies their value, so it can be the key of a cache.
_PLAIN_TYPES = {str, int, float, bool, type(None)}
_OF_CARDS = ("vram", "gpu_type")


class _Surroundings:
    """Reads the caller's folder, environment and limits, each only once."""

    def __init__(self, *, is_local: bool = True, passes_on: Container[str] | None = None) -> None:
        self._is_local = is_local
        self._passes_on = passes_on
        self._check_program = functools.cache(command_lines.check_program)

    def command(self, command: object, options: Options) -> list[str]:
        """Returns the words that the job will run, after checking them."""
        words = command_lines.as_words(command)
        if options.shell:
            if len(words) > 1 and any(re.search(r"""[\s'"]|^$""", word) for word in words):
                raise InputError("--shell takes one string. Put quotes around the whole command.")
            words = in_shell(" ".join(words), options)
        elif self._is_local:
            has_own_path = options.no_env or options.image or "PATH" in options.env
            on_our_path = not (options.force or has_own_path)
            self._check_program(words[0], self.folder(options), on_our_path)
        elif not words[0].startswith(("/", "./")):
            command_lines.check_is_name(words[0])
        command_lines.check_size(words)
        return [*map(portable, words)]

    def spec_fields(self, options: Options) -> dict[str, Any]:
        """Returns the fields of the job's GivenSpec that do not depend on its command."""
        return {
            "cwd": portable(self.folder(options)),
            "env": _checked_variables(options.env, self.environment(options)),
            "prepare": in_shell(portable(options.prepare), options) if options.prepare else None,
            "umask": self._umask,
            "limits": None if self.is_sent_away(options) else self._limits,
        }

    def check_image(self, image: str, options: Options) -> None:
        """Refuses a name that lacks its docker://. A path counts from the job's folder."""
        if is_pulled(image) or options.force:
            return
        is_here = os.path.exists(os.path.join(self.folder(options), os.path.expanduser(image)))
        may_be_there = not self._is_local and (image.endswith(".sif") or image[0] in "/.~")
        if not (is_here or may_be_there):
            raise InputError(
                f"image: there is no file or folder {quoted(image)}. "
                "For an image in a registry, put docker:// before its name."
            )

    def folder(self, options: Options) -> str:
        return options.cwd or self._cwd

    def environment(self, options: Options) -> str | None:
        return None if options.no_env or self.is_sent_away(options) else self._environment

    def is_sent_away(self, options: Options) -> bool:
        """Tells whether the job takes its folder to hosts that share nothing with this machine."""
        return options.upload and not self._is_local

    @functools.cached_property
    def _cwd(self) -> str:
        try:
            return os.getcwd()
        except FileNotFoundError:
            raise InputError("The current folder is gone. Change to one, or give --cwd.") from None

    @functools.cached_property
    def _environment(self) -> str:
        pairs = tuple(os.environb.items())
        if self._passes_on is not None:
            pairs = tuple(pair for pair in pairs if os.fsdecode(pair[0]) in self._passes_on)
        return _as_json(pairs)

    @functools.cached_property
    def _limits(self) -> dict[str, int]:
        return limits.current()

    @functools.cached_property
    def _umask(self) -> int:
        # os.umask() can read the mask only by setting it, which other threads would notice.
        with open("/proc/self/status", "rb", buffering=0) as status:
            found = re.search(rb"Umask:\s*(\d+)", status.read(512))
        return int(found[1], 8) if found else 0o022


def _is_login(name: str, value: str) -> bool:
    """Tells whether a variable is part of a login over TLS, which must not reach the store."""
    return name == "VRAMQ_API_TOKEN" or (name == "VRAMQ_URL" and value.startswith("https://"))


@functools.lru_cache(maxsize=1)
def _as_json(environment: tuple[tuple[bytes, bytes], ...]) -> str:
    pairs = ([part.decode(errors="surrogateescape") for part in pair] for pair in environment)
    kept = {name: value for name, value in pairs if name and not _is_login(name, value)}
    return json.dumps(kept, sort_keys=True)


def _checked_variables(given: Mapping[str, str], environment: str | None) -> dict[str, str]:
    if len(environment or "") + sum(map(len, given.values())) > _LARGEST_ENVIRONMENT:
        raise InputError("The environment is over 1 MiB. Trim it, or use --no-env and --env.")
    for name, value in given.items():
        if len(f"{name}={value}".encode(errors="replace")) > LONGEST_ARGUMENT:
            raise InputError(f"env: {quoted(name)} is over 128 KiB. Put the data in a file.")
    return {portable(name): portable(value) for name, value in given.items()}


class RequestBuilder:
    """One builder serves one submission, so that the caller's surroundings are read only once."""

    def __init__(self, *, is_local: bool = True, passes_on: Container[str] | None = None) -> None:
        """Unless `is_local`, the jobs' folders and programs need not exist on this machine.

        `passes_on` has the names of the caller's variables that the jobs get, if not all of them.
        """
        self._surroundings = _Surroundings(is_local=is_local, passes_on=passes_on)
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
            return 1, [self.command(command, self.parse(options), origin)]
        return sweeps.expand(
            command, given, self._sweep_job, self.warnings.append, origin, is_local=self._is_local
        )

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
        return self._request(self._spec(words, options), options, origin)

    def script(self, text: str, command: Sequence[str], options: Options) -> JobRequest:
        """Returns a job that runs a script, given as JSON, in place of the command's first word."""
        words = command_lines.as_words(command)
        command_lines.check_size(words)
        spec = GivenSpec(command=[*map(portable, words)], **self._fields_of_spec(options))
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
        call = Call(function=name, args=plain_args, kwargs=plain_kwargs, import_path=[])
        return self.of_call(call, options)

    def of_call(self, call: Call, options: Options, python: str | None = None) -> JobRequest:
        if options.tasks:
            raise InputError("Only commands take `tasks`. Leave it out of a call.")
        if options.image or self._surroundings.is_sent_away(options):
            python = python or "python3"
        # Another interpreter has packages of its own, and needs only the job's folder.
        path = [""] if python else [os.path.abspath(entry) for entry in sys.path]
        if options.upload:
            folder = self._surroundings.folder(options)
            path = [entry for each in path for entry in _in_copy_first(each, folder)]
        call = call.model_copy(update={"import_path": path})
        return self._request(self._spec([python or sys.executable], options, call), options)

    def parse(self, given: Mapping[str, Any]) -> Options:
        """Parses options. Equal options are checked only once, and give the same object."""
        items = (item for v in given.values() for item in (v if type(v) is tuple else [v]))
        if not _PLAIN_TYPES.issuperset(map(type, items)):
            return Options.parse(given, is_local=self._is_local)
        key = repr(given)
        if key not in self._options:
            self._options[key] = Options.parse(given, is_local=self._is_local)
        return self._options[key]

    def _sweep_job(
        self, command: list[str], given: Mapping[str, Any], variables: Mapping[str, str]
    ) -> JobRequest:
        """Builds one job of a sweep. It gets `variables`, unless --env sets them."""
        job = self.command(command, self.parse(given))
        update: dict[str, Any] = {
            "env": _checked_variables({**variables, **job.options.env}, job.environment)
        }
        if not (job.snapshot or job.options.upload):
            # With these, the job can note at its start whether its code has changed.
            update["root"], digests = self._digests(job.spec.cwd)
            job = job._replace(sources=digests)
        return job._replace(spec=job.spec.model_copy(update=update))

    def _request(self, spec: GivenSpec, options: Options, origin: str = "") -> JobRequest:
        environment = self._surroundings.environment(options)
        snapshot = (
            self._snapshot(self._surroundings.folder(options))[1] if options.snapshot else None
        )
        return JobRequest(spec, options, environment, snapshot, origin=origin)

    def _spec(self, command: list[str], options: Options, call: Call | None = None) -> GivenSpec:
        had_folder = os.path.isabs(command[0]) and os.path.isdir(os.path.dirname(command[0]))
        had_folder = had_folder and not options.image
        fields = self._fields_of_spec(options)
        return GivenSpec(
            command=command, had_program_folder=had_folder or None, call=call, **fields
        )

    def _fields_of_spec(self, options: Options) -> dict[str, Any]:
        """Returns every field but the command. Jobs with the same options share the result."""
        if id(options) not in self._spec_fields:
            fields = self._surroundings.spec_fields(options)
            if options.image:
                self._surroundings.check_image(options.image, options)
            if options.snapshot:
                fields["root"] = self._snapshot(self._surroundings.folder(options))[0]
            if len(self._spec_fields) >= _MOST_REMEMBERED:
                self._spec_fields.clear()
                self._options.clear()
            # The options are kept too, so that no other object can get their id.
            self._spec_fields[id(options)] = options, fields
        return self._spec_fields[id(options)][1]


def _in_copy_first(entry: str, folder: str) -> list[str]:
    """Returns the entries of the import path that stand for this one in an uploaded job."""
    is_uploaded = entry and os.path.commonpath([entry, folder]) == folder
    return [os.path.relpath(entry, folder), entry] if is_uploaded else [entry]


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


def with_preset(policy: Policy, name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    presets = policy.preset_options()
    if not presets:
        raise InputError("This queue has no presets. Remove --preset.")
    if name not in presets:
        raise InputError(f"This queue has no preset {quoted(name)}. {suggestion(name, presets)}")
    has_cards = str(given.get("gpus")) != "0"
    return dict(given) | {
        option: value
        for option, value in presets[name].items()
        if given.get(option) in (None, ()) and (has_cards or option not in _OF_CARDS)
    }
