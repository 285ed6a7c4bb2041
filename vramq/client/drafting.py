"""Checks a command or a call, and completes it with the submitter's folder and environment."""

import functools
import json
import os
import pkgutil
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from broker import limits, sources
from broker.errors import InputError
from broker.options import Options
from broker.specs import Call, NewJob, Shape, Spec
from broker.text import printable, quoted
from vramq.client import kinds
from vramq.client.owning import login

# Linux refuses a longer argument, and about twice as much in all.
_LONGEST_ARGUMENT = (128 << 10) - 1
_ARGUMENT_OVERHEAD = 9
_LARGEST_COMMAND = 1 << 20
_LARGEST_ENVIRONMENT = 1 << 20
_LARGEST_CALL = 16 << 20
_LONGEST_NAME = 60
# Their repr tells their value.
_PLAIN_TYPES = {str, int, float, bool, type(None)}


class Drafter:
    """Captures the submitter's surroundings once, for all the jobs of one submission."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        """About what was read on the way, such as a job file."""
        self._snapshot = functools.cache(sources.snapshot)
        self._digests = functools.cache(sources.digests)
        self._check_program = functools.cache(_check_program)
        self._options: dict[str, Options] = {}
        self._firsts: dict[tuple[int, str, str], tuple[Options, NewJob, dict[str, Any]]] = {}

    def options(self, given: Mapping[str, Any]) -> Options:
        """Like jobs are checked once."""
        if not _PLAIN_TYPES.issuperset(map(type, given.values())):
            return Options.parse(given)
        if (key := repr(given)) not in self._options:
            self._options[key] = Options.parse(given)
        return self._options[key]

    def watching_code(self, job: NewJob) -> NewJob:
        """The same job, which as it starts will note whether its code has changed."""
        if job.snapshot:
            return job
        root, digests = self._digests(job.spec.cwd)
        return job._replace(sources=digests, spec=job.spec.model_copy(update={"root": root}))

    def command(
        self,
        command: object,
        options: Options,
        origin: str = "",
        variables: Mapping[str, str] | None = None,
    ) -> NewJob:
        """`variables` are set unless --env sets them."""
        words = as_words(command)
        if options.shell:
            if len(words) > 1 and any(re.search(r"""[\s'"]|^$""", word) for word in words):
                raise InputError("--shell takes one string. Put quotes around the whole command.")
            name = " ".join(words)
            words = _in_shell(name)
            kind = kinds.of(words).text
        else:
            on_our_path = not (options.force or options.no_env or "PATH" in options.env)
            self._check_program(words[0], options.cwd or self._cwd, on_our_path)
            kind, name = kinds.of(words)
        _check_size(words)
        first, shared = self._first(options, name, kind)
        if variables:
            shared = shared | {"env": _variables({**variables, **options.env}, first.environment)}
        spec = Spec(command=[*map(_portable, words)], **shared)
        return NewJob(spec, None, origin, *first.terms)  # type: ignore[arg-type]

    def call(
        self,
        function: Callable[..., Any] | str,
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
        options: Options,
    ) -> NewJob:
        name = importable_name(function)
        if options.shell:
            raise InputError("shell is for commands. Leave it out of a call.")
        text = encoded_arguments(args, kwargs)
        plain_args, plain_kwargs = json.loads(text)
        import_path = [os.path.abspath(entry) for entry in sys.path]
        call = Call(function=name, args=plain_args, kwargs=plain_kwargs, import_path=import_path)
        first, shared = self._first(options, name.partition(":")[2], name)
        return first._replace(spec=Spec(command=[sys.executable], call=call, **shared))

    def _first(self, options: Options, name: str, kind: str) -> tuple[NewJob, dict[str, Any]]:
        """A job with no command, and the fields of its spec. Like jobs are copies of it."""
        if (key := (id(options), name, kind)) not in self._firsts:
            job = self._job(options, name, kind)
            shared = {field: value for field, value in job.spec if field not in ("command", "call")}
            # The options are kept too, so that no others get their id.
            self._firsts[key] = options, job, shared
        return self._firsts[key][1:]

    def _job(self, options: Options, name: str, kind: str) -> NewJob:
        cwd = options.cwd or self._cwd
        environment = None if options.no_env else self._environment
        root, snapshot = self._snapshot(cwd) if options.snapshot else (None, None)
        auto = options.vram == "auto"
        return NewJob(
            spec=Spec(
                command=[],
                cwd=_portable(cwd),
                env=_variables(options.env, environment),
                prepare=_in_shell(_portable(options.prepare)) if options.prepare else None,
                root=root,
                umask=self._umask,
                limits=limits.current(),
                threads=_threads(options),
                time_s=options.time,
                grace_s=options.grace,
                retry_oom=auto if options.retry_oom is None else options.retry_oom,
                spare_vram=auto,
            ),
            params=None,
            origin="",
            name=options.name or printable(name, _LONGEST_NAME) or "job",
            group=options.group,
            key=options.key,
            priority=options.priority,
            retries=options.retries,
            on_lost=options.on_lost,
            begin=options.begin,
            shape=Shape(
                owner=options.owner or self._login,
                kind=printable(f"{cwd}: {kind}", 1000),
                request=options.request(),
            ),
            environment=environment,
            deadline=options.deadline,
            preemptible=options.preemptible,
            after=options.after,
            after_any=options.after_any,
            max_running=options.max_running,
            snapshot=snapshot,
            enforce=options.enforce,
            stall_s=options.stall,
            force=options.force,
        )

    @functools.cached_property
    def _login(self) -> str:
        return login()

    @functools.cached_property
    def _cwd(self) -> str:
        try:
            return os.getcwd()
        except FileNotFoundError:
            raise InputError("The current folder is gone. Change to one, or give --cwd.") from None

    @functools.cached_property
    def _environment(self) -> str:
        return _as_json(tuple(os.environb.items()))

    @functools.cached_property
    def _umask(self) -> int:
        # os.umask() can only read it by setting it, under the feet of other threads.
        with open("/proc/self/status", "rb", buffering=0) as status:
            found = re.search(rb"Umask:\s*(\d+)", status.read(512))
        return int(found[1], 8) if found else 0o022


def _threads(options: Options) -> int | None:
    """A job with several cards usually runs a process for each, and they share its cores."""
    return None if options.cpus is None else max(1, int(options.cpus / max(1, options.gpus)))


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


@functools.lru_cache(maxsize=1)
def _as_json(environment: tuple[tuple[bytes, bytes], ...]) -> str:
    pairs = ([part.decode(errors="surrogateescape") for part in pair] for pair in environment)
    return json.dumps({name: value for name, value in pairs if name}, sort_keys=True)


def _variables(given: Mapping[str, str], environment: str | None) -> dict[str, str]:
    if len(environment or "") + sum(map(len, given.values())) > _LARGEST_ENVIRONMENT:
        raise InputError("The environment is over 1 MiB. Trim it, or use --no-env and --env.")
    for name, value in given.items():
        if len(f"{name}={value}".encode(errors="replace")) > _LONGEST_ARGUMENT:
            raise InputError(f"env: {quoted(name)} is over 128 KiB. Put the data in a file.")
    return {_portable(name): _portable(value) for name, value in given.items()}


def _in_shell(script: str) -> list[str]:
    if "\0" in script:
        raise InputError("The command holds a NUL character, which no program can take. Remove it.")
    return ["bash" if shutil.which("bash") else "sh", "-c", script]


def _portable(text: str) -> str:
    """The same bytes on any host, whatever the submitter's locale."""
    if text.isascii():
        return text
    try:
        return os.fsencode(text).decode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InputError(f"{quoted(text)} cannot be encoded in this locale. Use UTF-8.") from None


def as_words(command: object) -> list[str]:
    parts = command if isinstance(command, (list, tuple)) else [] if command is None else [command]
    words = []
    for part in parts:
        if isinstance(part, str):
            words.append(part)
        elif isinstance(part, (int, float)) and not isinstance(part, bool):
            words.append(str(part))
        elif isinstance(part, bytes | os.PathLike):
            words.append(os.fsdecode(part))
        else:
            fix = "Use client.call for a function" if callable(part) else "Give a list of strings"
            raise InputError(f"{quoted(part)} cannot be part of a command. {fix}.")
    if not words or not words[0].strip():
        raise InputError(
            "There is no command. Give one, as in: submit --vram 8G -- python train.py"
        )
    if "\0" in "".join(words):
        raise InputError("The command holds a NUL character, which no program can take. Remove it.")
    return words


def _check_size(words: list[str]) -> None:
    sizes = [len(word if word.isascii() else word.encode(errors="replace")) for word in words]
    if (
        max(sizes) > _LONGEST_ARGUMENT
        or sum(sizes) + _ARGUMENT_OVERHEAD * len(sizes) > _LARGEST_COMMAND
    ):
        raise InputError(
            "The command is over 1 MiB, or one argument over 128 KiB. Put the data in a file."
        )


def _check_program(program: str, cwd: str, on_our_path: bool) -> None:
    if os.path.exists(path := os.path.join(cwd, program)):
        relative = not all(map(os.path.isabs, os.get_exec_path()))
        if (
            on_our_path
            and os.path.isfile(path)
            and not ("/" in program or relative or shutil.which(program))
        ):
            raise InputError(
                f"{quoted(program)} is in the folder, but not on PATH. "
                "Put ./ or its interpreter, such as bash or python, before it."
            )
        return
    if len(program.split()) > 1:
        raise InputError(
            f"{quoted(program)} is one word, and no program has that name. "
            "Drop the quotes (in Python, pass a list), or add --shell."
        )
    if program.startswith("CUDA_VISIBLE_DEVICES="):
        raise InputError("vramq sets CUDA_VISIBLE_DEVICES itself. Remove that from the command.")
    if re.match(r"\w+=", program):
        raise InputError(
            f"{quoted(program)} is no program. To set a variable, put --env before it."
        )


def importable_name(function: object) -> str:
    if isinstance(function, str):
        if not re.fullmatch(r"[^\W\d][\w.]*:[^\W\d][\w.]*", function):
            raise InputError(f"{quoted(function)} names no function. Write it as module:name.")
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
