"""The options of a job, each declared once.

The flag, the Python keyword, the column of a job file and the row in the manual all come from the
declaration. `submit --help` loads this module, so it imports nothing heavy.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, get_args

from vramq.broker.config import notify_addresses, validation
from vramq.broker.config.validation import (
    label,
    number,
    one_of,
    pairs,
    printable_pairs,
    text,
    whole_number,
    yes_or_no,
)
from vramq.broker.errors import InputError, suggestion
from vramq.broker.host import cuda
from vramq.broker.text import quoted
from vramq.broker.units import parse_duration, parse_moment, parse_size

OnLost = Literal["requeue", "wait", "fail"]
OnTimeout = Literal["requeue", "fail"]
IfUnmet = Literal["cancel", "hold"]
_LONGEST_LABELS = 8192
_PINNING_VARIABLES = (cuda.VISIBLE_DEVICES, cuda.DEVICE_ORDER)


class Option(NamedTuple):
    parse: Callable[[Any], object]
    metavar: str | None
    """What stands for the value in the help. A switch has None."""
    help: str
    shown_default: str = ""
    manual: str = ""
    """A link to the section of the manual that says more."""
    repeats: bool = False
    warm: bool = False
    """Whether calls of warm functions take the option."""
    column: bool = True
    """Whether a job file may set it. If not, a column of that name is a parameter."""
    request: str = ""
    spec: str = ""
    record: str = ""
    """These three name the field of Request, Spec or the job's record that gets the value."""

    @property
    def is_quantity(self) -> bool:
        """Tells whether the value may have decimals, which a spreadsheet may write with a comma."""
        return self.metavar in ("SIZE", "CORES", "DURATION", "WHEN")


def _option(default: object, *declaration: Any, **details: Any) -> Any:
    option = Option(*declaration, **details)
    metadata = {"option": option, "description": option.help}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _variables(value: object) -> dict[str, str]:
    found = pairs(value)
    for name, content in found.items():
        if not name or "=" in name or "\0" in name + content:
            raise InputError(f"{quoted(name)} cannot be set. Leave out '=' and NUL characters.")
        if name in _PINNING_VARIABLES:
            raise InputError(f"vramq sets {name} itself. Choose cards with --gpus and --gpu-type.")
    return found


def _folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.path.isdir(os.path.expanduser(value)):
        raise InputError(f"{quoted(value)} is not a folder. Create it, or give another.")
    return os.path.abspath(os.path.expanduser(value))


def _distant_folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.path.isabs(value) or "\0" in str(value):
        raise InputError(f"{quoted(value)} is not a full path. Give one that starts with /.")
    return os.fspath(value)


def _parsed(name: str, value: object, is_local: bool) -> Any:
    return (_distant_folder if name == "cwd" and not is_local else OPTIONS[name].parse)(value)


def _vram(value: object) -> int | str:
    word = str(value).strip().lower()
    return word if word in ("auto", "whole") else parse_size(value)


def _job_words(value: object) -> tuple[str, ...]:
    """Accepts an id, a Job, the name of a group, or several of those."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(str(getattr(item, "id", item)) for item in items)


def _file(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else text(value)
    if not name or "\0" in name or len(name) > 4096:
        raise InputError(f"{quoted(name)} cannot name a file. Give a path like out/{{id}}.log.")
    return name


def _image(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else text(value)
    if not name.strip() or name.startswith("-") or not name.isprintable() or len(name) > 4096:
        raise InputError(f"{quoted(name)} is no image. Write it like docker://python:3.12.")
    return name


def _labels(value: object) -> dict[str, str]:
    found = printable_pairs(value)
    # Labels are read with the job's record, so everyone's listings pay for their size.
    if sum(map(len, (*found, *found.values()))) > _LONGEST_LABELS:
        raise InputError(f"give at most {_LONGEST_LABELS:,} characters in all.")
    return found


def _host_names(value: object) -> tuple[str, ...]:
    names = (name.strip() for word in _job_words(value) for name in word.split(","))
    return tuple(sorted({*map(label, names)}))


def _time_limit(value: object) -> float:
    seconds = parse_duration(value)
    if seconds == 0:
        raise InputError("a limit of zero would end the job at once. Leave it out for no limit.")
    return seconds


# fmt: off
@dataclass(frozen=True)
class Options:
    vram: int | Literal["auto", "whole"] | None = _option(
        None, _vram, "SIZE", "The VRAM that it needs on each GPU, like 8G, or auto, or whole.",
        "whole, or the queue's default_vram", manual="vram.md#--vram-auto", warm=True)
    gpus: int = _option(
        1, whole_number(0, 64), "N", "How many cards of one model it needs on one host. May be 0.",
        "1", warm=True, request="gpus")
    priority: int = _option(
        3, whole_number(1, 5, ", where 5 is the most urgent"), "1..5", "5 is the most urgent.",
        "3", manual="planner.md#order", warm=True, record="priority")
    time: float | None = _option(
        None, _time_limit, "DURATION", "Stop it after it has run so long, like 90s, 1h30m or 2d.",
        warm=True, request="time_s", spec="time_s")
    deadline: datetime | timedelta | None = _option(
        None, parse_moment, "WHEN", "Stop it at this time. Its turn comes sooner if time is short.",
        manual="planner.md#deadlines")
    preemptible: bool = _option(
        False, yes_or_no, None, "It may be stopped and queued again for a more urgent job.",
        manual="planner.md#preemption", record="preemptible")
    resumable: bool = _option(
        False, yes_or_no, None, "It saves its work when stopped, so shorter jobs may go first.",
        manual="long-runs.md", request="resumable", spec="resumable", record="resumable")
    on_timeout: OnTimeout | None = _option(
        None, one_of(*get_args(OnTimeout)), "requeue|fail",
        "Whether it is queued again at its time limit.", "fail",
        manual="long-runs.md#turns", spec="on_timeout")
    signal: str | None = _option(
        None, validation.normalised_notice, "USR1@2m",
        "Send this signal so long before a planned stop.",
        manual="long-runs.md#a-signal-ahead", spec="signal", record="signal")
    cpus: float | None = _option(
        None, number(0.001, 100_000), "CORES", "Book so many cores. Thread pools follow this.",
        manual="#inside-a-job", warm=True)
    mem: int | None = _option(
        None, parse_size, "SIZE", "Book so much RAM.", warm=True, request="mem_mb")
    gpu_type: str | None = _option(
        None, label, "MODEL", "Run only on cards whose model has these words, like A100|H100.",
        warm=True, request="gpu_type")
    require: dict[str, str] = _option(
        {}, printable_pairs, "K=V", "Run only on hosts that were started with --capability K=V.",
        repeats=True, warm=True, request="require")
    host: str | None = _option(
        None, label, "HOST", "Run only on this host.", warm=True, request="host")
    exclude: tuple[str, ...] = _option(
        (), _host_names, "HOST", "Keep off this host.",
        repeats=True, warm=True, column=False, request="exclude")
    exclusive: bool = _option(
        False, yes_or_no, None, "Wait for a host to itself, and take all of its idle cards.",
        column=False, request="exclusive")
    port: int | None = _option(
        None, whole_number(1, 65535), "N", "Book this port on its host, as $VRAMQ_PORT.",
        manual="serving.md", column=False, request="port")

    name: str | None = _option(
        None, label, "TEXT", "The name in listings.", "from the command", warm=True)
    owner: str | None = _option(
        None, label, "NAME", "Whose job it is. In shared mode, only admins may name another.",
        "your login", warm=True)
    group: str | None = _option(
        None, label, "NAME", "A label by which to list, wait for and cancel jobs.", record="group")
    label: dict[str, str] = _option(
        {}, _labels, "K=V", "A note of your own, which `show` prints.", repeats=True, column=False)
    key: str | None = _option(
        None, validation.label, "TEXT", "If you submit the same key again, you get the first job.",
        record="key")
    notify: str | None = _option(
        None, notify_addresses.parse, "URL", "Tell this webhook or mailto: address when it ends.",
        manual="notifications.md")

    retries: int = _option(
        0, whole_number(0, 1000), "N", "How often to run it again after it fails.",
        "0", record="retries")
    retry_oom: bool | None = _option(
        None, yes_or_no, None, "If it runs out of VRAM, run it again with more.",
        "on if it has a --vram", manual="vram.md#running-out")
    enforce: bool = _option(
        False, yes_or_no, None, "Stop it if it passes its booking, even into free room.",
        manual="vram.md#overruns", warm=True, record="enforce")
    stall: float | None = _option(
        None, _time_limit, "DURATION", "Stop it if it does nothing for so long.",
        manual="vram.md#stalled-jobs", record="stall_s")
    on_lost: OnLost = _option(
        "wait", one_of(*get_args(OnLost)), "wait|requeue|fail",
        "What to do if its host goes offline or reboots.",
        "wait", manual="failures.md#lost-jobs", record="on_lost")
    grace: float = _option(
        30.0, parse_duration, "DURATION", "The time from SIGTERM to SIGKILL when it is stopped.",
        "30s", manual="#stopping", warm=True, spec="grace_s")

    begin: datetime | timedelta | None = _option(
        None, parse_moment, "WHEN", "Do not start it before then, like 2h or 2030-01-31T18:00.")
    after: tuple[str, ...] = _option(
        (), _job_words, "IDS", "Start it once these jobs or groups have completed.",
        manual="sweeps.md#pipelines", repeats=True)
    after_any: tuple[str, ...] = _option(
        (), _job_words, "IDS", "Start it once these jobs or groups have ended in any way.",
        manual="sweeps.md#pipelines", repeats=True)
    after_failure: tuple[str, ...] = _option(
        (), _job_words, "IDS", "Start it once these have ended, unless all of them completed.",
        manual="sweeps.md#pipelines", repeats=True, column=False)
    after_start: tuple[str, ...] = _option(
        (), _job_words, "IDS", "Start it once these have started, or ended without starting.",
        manual="sweeps.md#pipelines", repeats=True, column=False)
    if_unmet: IfUnmet | None = _option(
        None, one_of(*get_args(IfUnmet)), "cancel|hold",
        "What to do if its dependencies can no longer be met.", "cancel",
        manual="sweeps.md#pipelines", column=False, record="if_unmet")
    hold: bool = _option(
        False, yes_or_no, None, "Do not start it until it is released.",
        column=False, record="held")
    max_running: int | None = _option(
        None, whole_number(1, 1_000_000), "N", "Run at most N jobs of its group at once.",
        manual="sweeps.md", record="max_running")

    nodes: int = _option(
        1, whole_number(1, 512), "N", "Run the command on N hosts together, as a gang.",
        "1", manual="distributed.md")
    tasks: int | None = _option(
        None, whole_number(1, 4096), "N", "Run N copies of the command on each host.",
        "1", manual="distributed.md#tasks", column=False, spec="tasks")
    shard_layers: int | None = _option(
        None, whole_number(1, 100_000), "N", "Split a model of N layers over several cards.",
        manual="distributed.md", request="shard_layers")
    model_size: int | None = _option(
        None, parse_size, "SIZE", "The VRAM that all of those layers take together.",
        manual="distributed.md", request="model_size_mb")
    model: str | None = _option(
        None, validation.label, "NAME", "Prefer hosts that already hold this model.",
        manual="distributed.md", warm=True, request="model")
    prepare: str | None = _option(
        None, text, "COMMAND", "Run this shell command first, on every host of the job.",
        manual="distributed.md")

    upload: bool = _option(
        False, yes_or_no, None, "Send its folder along, and run it inside a copy of its own.",
        manual="laptop.md", column=False)
    image: str | None = _option(
        None, _image, "IMAGE", "Run it in this container: docker://NAME, a .sif file or a folder.",
        manual="environments.md#containers", column=False, spec="image")
    snapshot: bool = _option(
        False, yes_or_no, None, "Run the code as it is now, even if you edit it later.",
        manual="sweeps.md#editing-while-a-sweep-waits")
    env: dict[str, str] = _option(
        {}, _variables, "K=V", "Set a variable for the job.", repeats=True, warm=True)
    no_env: bool = _option(
        False, yes_or_no, None, "Do not pass on your environment.", warm=True)
    cwd: str | None = _option(
        None, _folder, "DIR", "Run it in this folder.", "the current one", warm=True)
    output: str | None = _option(
        None, _file, "FILE", "Also append its output to this file, like out/{id}.log.",
        manual="#output-in-a-file", column=False, spec="output")
    error: str | None = _option(
        None, _file, "FILE", "Append its stderr to this file, and not to that of --output.",
        manual="#output-in-a-file", column=False, spec="error")
    shell: bool = _option(
        False, yes_or_no, None, "Run one string through bash, or through sh if there is no bash.")
    force: bool = _option(
        False, yes_or_no, None, "Queue it even if no known host could run it.", warm=True)
    # fmt: on

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, is_local: bool = True) -> "Options":
        """Checks what a user gave. An option that is None takes its default.

        Unless `is_local`, the job is for another machine or account, and no file is looked at.
        """
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in OPTIONS:
                raise InputError(f"{name} is unknown. {suggestion(str(name), OPTIONS)}")
            try:
                if value is not None:
                    values[name] = _parsed(name, value, is_local)
            except ValueError as error:
                raise InputError(f"{name}: {error}") from None
        options = cls(**values)
        options.check_together()
        return options

    @staticmethod
    def accepts(name: str, value: object, *, is_local: bool = True) -> bool:
        """Tells whether the value suits that option, whatever the other options are."""
        try:
            if value is not None and name in OPTIONS:
                _parsed(name, value, is_local)
        except ValueError:
            return False
        return name in OPTIONS

    @property
    def threads(self) -> int | None:
        """Returns the cores per card, because a job usually runs one process for each card."""
        return None if self.cpus is None else max(1, int(self.cpus / max(1, self.gpus)))

    def values_for(self, target: Literal["request", "spec", "record"]) -> dict[str, Any]:
        """Returns the values that go straight into the target, by the names of its fields."""
        values = ((key, getattr(self, name)) for name, key in _TARGETS[target].items())
        return {key: v for key, v in values if v not in (None, ()) and v is not False}

    @property
    def has_dependencies(self) -> bool:
        return bool(self.after or self.after_any or self.after_failure or self.after_start)

    def check_together(self) -> None:
        if self.gpus == 0 and (self.vram or self.gpu_type):
            option = "--vram" if self.vram else "--gpu-type"
            raise InputError(f"A job with --gpus 0 sees no GPU. Drop {option}, or ask for a GPU.")
        if self.signal and self.time and validation.parse_notice(self.signal).lead_s >= self.time:
            raise InputError(f"--signal {self.signal} needs a longer --time. Change one of them.")
        if self.max_running and not self.group:
            raise InputError("--max-running caps a group. Give --group, or make a sweep.")
        if bool(self.shard_layers) != bool(self.model_size):
            raise InputError("--shard-layers and --model-size go together. Give both.")
        if self.shard_layers and (self.vram or self.gpus != 1 or self.nodes != 1):
            raise InputError(
                "Shards get the cards that they need. Drop --vram, --gpus and --nodes."
            )
        if self.shard_layers and self.tasks:
            raise InputError("Each shard is one process. Drop --tasks.")
        if self.upload and self.snapshot:
            raise InputError("An upload already fixes the code as it is now. Drop --snapshot.")
        if self.upload and (self.nodes > 1 or self.shard_layers):
            raise InputError("An upload stays on one host. For several, use a shared disk.")
        if self.exclusive and (self.shard_layers or self.vram == "auto"):
            raise InputError("--exclusive takes whole cards. Drop --vram auto and --shard-layers.")
        if self.port and self.shard_layers:
            raise InputError("Several shards may share a host. Drop --port, and use $MASTER_PORT.")
        if self.host in self.exclude:
            raise InputError("--host names a host that --exclude rules out. Drop one of them.")
        if self.nodes > 1 and self.host:
            raise InputError("--host names one host, and --nodes needs several. Use --require.")


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}

ANY_HOST = "any"
"""`update` and `run` take this for --host."""

CHANGEABLE_OPTIONS = (
    "vram", "gpus", "time", "deadline", "cpus", "mem", "gpu_type", "host", "priority",
    "max_running",
)  # fmt: skip
"""`update` and `retry` take these."""

PRESET_OPTIONS = ("vram", "gpu_type", "require", "host", "exclude", "time", "priority")
"""An admin's preset may give these."""

SWEEP_OPTIONS = {
    "array": Option(str, "0-15%4", "Queue a job for each {index}, 4 at once.", manual="sweeps.md"),
    "param": Option(
        str, "lr=1,2", "Queue a job for each value of {lr}.", manual="sweeps.md", repeats=True
    ),
    "file": Option(
        str, "FILE", "Queue a job for each row or line. - is stdin.", manual="sweeps.md#job-files",
        column=False,
    ),
}
"""These turn one submission into many, so submission/sweeps.py reads them before there is a job."""

_TARGETS = {
    target: {name: getattr(each, target) for name, each in OPTIONS.items() if getattr(each, target)}
    for target in ("request", "spec", "record")
}
