"""Expands one submission into many jobs, as its `array`, `param` and `file` options ask."""

import contextlib
import difflib
import hashlib
import itertools
import math
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vramq.broker.config.options import SWEEP_OPTIONS, Options
from vramq.broker.errors import InputError
from vramq.broker.text import printable, quoted
from vramq.service import kinds
from vramq.service.models import MOST_JOBS, JobRequest
from vramq.submission import job_files, placeholders
from vramq.submission.command_lines import as_words
from vramq.submission.job_files import Entry

Build = Callable[[list[str], Mapping[str, Any], Mapping[str, str]], JobRequest]
"""Makes one job from its command, its options, and the variables that hold its parameters."""

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")


def is_sweep(given: Mapping[str, Any]) -> bool:
    named = given.keys() & SWEEP_OPTIONS.keys()
    return bool(named) and any(given[name] not in (None, ()) for name in named)


def expand(
    command: object,
    given: Mapping[str, Any],
    build: Build,
    warn: Callable[[str], None],
    origin: str,
    *,
    is_local: bool,
) -> tuple[int, Iterator[JobRequest]]:
    """Returns the size of the sweep, and its jobs, which form one group."""
    words = as_words(command) if command not in (None, (), []) else []
    shared = {name: value for name, value in given.items() if value not in (None, ())}
    shared |= {"group": given.get("group") or _group_name(words, given)}
    entries = [Entry("", words, shared, {})]
    path = shared.pop("file", None)
    if path is not None:
        entries = job_files.read(Path(path), entries[0], warn, is_local=is_local)
    grids, size = [], 0
    for entry in entries:
        with _blaming(entry):
            grids.append(_grid(entry))
            size += grids[-1].size
            if size > MOST_JOBS:
                raise InputError(f"The submission has over {MOST_JOBS:,} jobs. Split it.")

    def jobs() -> Iterator[JobRequest]:
        positions = itertools.count()
        trials: dict[object, int] = {}
        for entry, grid in zip(entries, grids, strict=True):
            with _blaming(entry):
                for values in grid.points():
                    job = _job(build, entry.words, grid.options, values, next(positions))
                    if placeholders.names_in(str(grid.options.get("key"))):
                        _refuse_shared_key(job, trials)
                    yield job._replace(params=values, origin=entry.where or origin)

    return size, jobs()


def _refuse_shared_key(job: JobRequest, trials: dict[object, int]) -> None:
    """Refuses a key that an unlike job already has. `trials` collects a hash for each key."""
    trial = hash(job.spec.trial())
    if trials.setdefault((job.options.owner, job.options.key), trial) != trial:
        raise InputError(
            f"Two unlike jobs get the key {quoted(job.options.key)}, so only one would run. "
            "Put every parameter in the key, or none."
        )


@contextlib.contextmanager
def _blaming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{entry.where}: {error}" if entry.where else str(error)) from None


def _group_name(words: list[str], given: Mapping[str, Any]) -> str:
    stem = Path(kinds.of(words).name if words else given.get("file") or "").stem
    return group_name(stem, given.get("key"))


def group_name(stem: str, key: object = None) -> str:
    """Returns a new name, except that the same key leads to the same group."""
    salt = str(key or secrets.token_hex())
    tag = hashlib.sha256(salt.encode(errors="replace")).hexdigest()[:5]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', printable(stem, 20)).strip('-') or 'sweep'}-{tag}"


class _Grid(NamedTuple):
    options: dict[str, Any]
    axes: dict[str, list[str]]
    indices: Sequence[int] | None

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes.values())) * len(self.indices or [0])

    def points(self) -> Iterator[dict[str, str]]:
        for values in itertools.product(*self.axes.values()):
            point = dict(zip(self.axes, values, strict=True))
            if self.indices is None:
                yield point
            else:
                yield from (point | {"index": str(index)} for index in self.indices)


def _grid(entry: Entry) -> _Grid:
    options = dict(entry.options)
    params = _axes(options.pop("param", None) or ())
    axes = _joined({name: [value] for name, value in entry.values.items()}, params)
    array, indices = options.pop("array", None), None
    if array is not None:
        indices, cap = parse_array(array)
        options["max_running"] = options.get("max_running") or cap
    _refuse_typos(entry, axes if indices is None else _joined(axes, {"index": []}))
    return _Grid(options, axes, indices)


def _joined(first: dict[str, list[str]], second: dict[str, list[str]]) -> dict[str, list[str]]:
    if twice := first.keys() & second.keys():
        raise InputError(f"{{{min(twice)}}} is given twice. List all its values in one place.")
    return first | second


def _axes(param: object) -> dict[str, list[str]]:
    """Returns each parameter's values, given `lr=1e-3,1e-4`, a list of those, or a dict."""
    pairs: list[tuple[object, object]] = []
    if isinstance(param, Mapping):
        pairs += param.items()
    else:
        for item in param if isinstance(param, list | tuple) else [param]:
            name, _, text = str(item).partition("=")
            pairs.append((name.strip(), _values(text) if text else []))
    axes: dict[str, list[str]] = {}
    for key, given in pairs:
        several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        values = [str(value) for value in itertools.islice(several, MOST_JOBS + 1)]
        if (
            not re.fullmatch(rf"(?![0-9]){placeholders.NAME}", str(key), re.ASCII)
            or not values
            or "" in values
        ):
            raise InputError(
                f"param: {quoted(key)} needs a name and values. Write it like lr=1e-3,1e-4."
            )
        axes = _joined(axes, {str(key): values})
    return axes


def _values(text: str) -> list[str]:
    """Splits text at each comma that is not inside brackets or after a backslash."""
    values = [""]
    depth = 0
    for piece in re.findall(r"\\,|.", text, re.DOTALL):
        depth = max(0, depth + (piece in "([{") - (piece in ")]}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece[-1]
    return values


def _refuse_typos(entry: Entry, names: Collection[str]) -> None:
    """Refuses only placeholders close to a parameter's name, as JSON and shells use braces too."""
    written = placeholders.names_in(repr([entry.words, entry.options]))
    for name in set(names) - written:
        for other in written.difference(names):
            if difflib.get_close_matches(other.lower(), [name.lower()], cutoff=0.75):
                raise InputError(f"{{{other}}} would not be filled. Did you mean {{{name}}}?")


def parse_array(array: object) -> tuple[Sequence[int], str | None]:
    """Returns the indices and the cap on running jobs of `0-15%4`, `1,3,10-20:5` or a range."""
    if isinstance(array, range) and array and array.step > 0:
        array = f"{array.start}-{array[-1]}:{array.step}"
    items = array[: MOST_JOBS + 1] if isinstance(array, range | list | tuple) else [array]
    text = ",".join(map(str, items))
    spans, percent, cap = text.replace(" ", "").partition("%")
    ranges = [
        range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
        if match
        else range(0)
        for match in map(_RANGE.fullmatch, spans.split(","))
    ]
    if not all(ranges) or (percent and not cap):
        raise InputError(f"array: {quoted(text)} is not a list of indices. Write it like 0-15%4.")
    if len(ranges) == 1:
        return ranges[0][: MOST_JOBS + 1], cap or None
    return [*dict.fromkeys(itertools.islice(itertools.chain(*ranges), MOST_JOBS + 1))], cap or None


def _job(
    build: Build, words: list[str], given: dict[str, Any], values: dict[str, str], position: int
) -> JobRequest:
    filled = {name: _filled(value, values) for name, value in given.items()}
    if given.get("prepare"):
        filled["prepare"] = placeholders.fill_script(str(given["prepare"]), values)
    if given.get("key") and filled["key"] == given["key"]:
        filled["key"] = f"{given['key']}#{position}"
    shell = Options.parse({"shell": filled["shell"]}).shell if filled.get("shell") else False
    variables = {placeholders.variable_for(name): value for name, value in values.items()}
    if len(variables) < len(values):
        raise InputError("Two parameters differ only in '.', '-', '/' or '_'. Rename one.")
    if "index" in values:
        variables["VRAMQ_ARRAY_INDEX"] = values["index"]
    command = []
    for at, word in enumerate(words):
        if shell or placeholders.is_script(words, at):
            command.append(placeholders.fill_script(word, values))
        else:
            command.append(placeholders.fill(word, values))
    if shell and len(words) > 1 and not any(re.search(r"""[\s'"]|^$""", w) for w in words):
        command = [placeholders.fill_script(" ".join(words), values)]
    if any("\0" in value for value in values.values()):
        raise InputError("A value holds a NUL character, which no program can take. Remove it.")
    return build(command, filled, variables)


def _filled(value: Any, values: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return placeholders.fill(value, values)
    if isinstance(value, list | tuple):
        return tuple(_filled(item, values) for item in value)
    if isinstance(value, Mapping):
        return {key: _filled(item, values) for key, item in value.items()}
    return value
