"""What a submitter asks for. Only `update` and `retry` change it afterwards."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict
from typing_extensions import Self

from vramq.broker.config import validation
from vramq.broker.config.options import Options
from vramq.broker.text import count
from vramq.broker.units import format_size

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"))
LARGEST_INLINE_PAYLOAD = 16 << 10
LARGEST_PAYLOAD = 2 << 30
LARGEST_PACKING = 64 << 20
"""What a zip file may add to the 2 GiB of an upload."""
PAYLOAD_CHUNK_BYTES = 1 << 20


class Model(BaseModel):
    """A stored value. Fields from a later release are ignored."""

    # Each model is built on first use, so that commands start quickly.
    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_inf_nan="constants")

    # Pydantic's codec is quicker, but only the json module carries the bytes of
    # arguments that are not UTF-8. None is left out because Lua reads null as true.
    def dumps(self) -> str:
        try:
            text = self.__pydantic_serializer__.to_json(self, exclude_none=True)
            return text.decode("ascii")
        except ValueError:
            return json.dumps(self.model_dump(exclude_none=True))

    def canonical(self) -> str:
        """Returns JSON that is the same for equal values."""
        return _ENCODER.encode(self.model_dump(exclude_none=True))

    @classmethod
    def loads(cls, text: str) -> Self:
        try:
            loaded: Self = cls.__pydantic_validator__.validate_json(text)
        except ValueError:
            return cls.model_validate(json.loads(text))
        return loaded


class Request(Model):
    """The resources that a job needs, and where it may run."""

    gpus: int = 1
    vram_mb: int | None = None
    """The VRAM on each GPU. None means the whole card."""
    auto: bool = False
    """Whether the size is learned from jobs of the same kind."""
    millicores: int = 0
    mem_mb: int = 0
    gpu_type: str | None = None
    require: dict[str, str] = {}
    host: str | None = None
    exclude: tuple[str, ...] | None = None
    """The names of the hosts that the job must not get."""
    exclusive: bool | None = None
    port: int | None = None
    has_image: bool | None = None
    time_s: float | None = None
    requeues: bool | None = None
    """Whether the job is queued again at its time limit, which then says nothing of its length."""
    resumable: bool | None = None
    notice_s: float | None = None
    """How long before a planned stop the job gets its --signal."""
    nodes: int | None = None
    """The number of hosts. Each of them provides all of the above."""
    shard_layers: int | None = None
    model_size_mb: int | None = None
    model: str | None = None
    """The name of a model. Hosts that hold it are preferred."""
    pool: str | None = None
    """The pool that the job serves, if it is a warm process."""

    # These fields are set only for planning, and are never stored.
    least_mb: int | None = None
    """A card that is smaller than vram_mb is booked whole if it has at least this much."""
    avoid: tuple[str, ...] | None = None
    """The UUIDs of the cards that the job must not get."""
    free_room_only: bool | None = None
    """If set, the job neither preempts others nor has cards reserved for it."""

    @classmethod
    def from_options(cls, options: Options) -> Self:
        cores = options.cpus or (1 if options.gpus == 0 else 0)
        return cls(
            vram_mb=options.vram if isinstance(options.vram, int) else None,
            auto=options.vram == "auto",
            millicores=round(cores * 1000),
            notice_s=validation.parse_notice(options.signal).lead_s if options.signal else None,
            requeues=options.on_timeout == "requeue" or None,
            has_image=bool(options.image) or None,
            nodes=options.nodes if options.nodes > 1 else None,
            **options.values_for("request"),
        )

    def allows_host(self, name: str) -> bool:
        return self.host in (None, name) and name not in (self.exclude or ())

    @property
    def names_places(self) -> bool:
        """Tells whether hosts that are alike may differ for this request."""
        return bool(self.host or self.exclude or self.avoid or self.port)

    @property
    def one_per_card(self) -> str | None:
        """Returns a key. Jobs that have the same key never share a card."""
        return self.pool

    @property
    def keeps_work(self) -> bool:
        """Tells whether each attempt goes on from where the one before stopped."""
        return bool(self.resumable or self.requeues)

    @property
    def is_gang(self) -> bool:
        return bool(self.nodes or self.shard_layers)

    def describe(self) -> str:
        if self.shard_layers:
            return f"{format_size(self.model_size_mb or 0)} in {count(self.shard_layers, 'layer')}"
        return self._per_host() + (f", on each of {self.nodes} hosts" if self.nodes else "")

    def _per_host(self) -> str:
        if self.exclusive:
            return "a whole host" + (f" with {count(self.gpus, 'GPU')}" if self.gpus > 1 else "")
        if self.gpus == 0:
            return "CPU only"
        if self.auto and self.vram_mb is None:
            return f"VRAM to be learned, on {count(self.gpus, 'GPU')}"
        if self.vram_mb is None:
            return count(self.gpus, "whole GPU")
        each = "each of " if self.gpus > 1 else ""
        return f"{format_size(self.vram_mb)} on {each}{count(self.gpus, 'GPU')}"


class Shape(Model):
    """What the planner knows of a job. Jobs of one shape and priority wait in one ready set."""

    owner: str
    kind: str
    """What the job runs, apart from the values passed to it."""
    request: Request

    @functools.cached_property
    def text(self) -> str:
        """Returns the canonical JSON, cached since the jobs of a submission share a shape."""
        return self.canonical()


load_shape = functools.lru_cache(maxsize=4096)(Shape.loads)


class Pickled(Model):
    """How to run a call whose function and arguments are in its job's payloads."""

    python: str
    """The version of the Python that pickled them, like 3.12."""


class Call(Model):
    """A Python function and its arguments."""

    function: str
    args: list[Any]
    kwargs: dict[str, Any]
    import_path: list[str]
    pickled: Pickled | None = None


class Caller(Model):
    """The `vramq run` of an interactive job."""

    pid: int | None = None
    """Its process, if it runs the command itself. Otherwise it connects to the job's socket."""
    socket: str
    secret: str = ""


class Warm(Model):
    """How a warm process serves its function's calls."""

    pool: str
    idle_s: float
    call_time_s: float | None = None


class Launcher(Model):
    """A module of vramq that starts the command, as the job's owner. See job/launcher.py."""

    module: str
    settings: dict[str, Any]


class GivenSpec(Model):
    """The part of a job's spec that its submitter gives: what it runs, and in what surroundings.

    No policy covers these fields. One that a policy may limit belongs in `Spec`.
    """

    command: list[str]
    """The command to run. For a call, it holds only the submitter's interpreter."""
    had_program_folder: bool | None = None
    """Whether the program is a full path whose folder existed when the job was submitted."""
    call: Call | None = None
    caller: Caller | None = None
    launcher: Launcher | None = None
    prepare: list[str] | None = None
    cwd: str
    root: str | None = None
    """The folder that its sources or snapshot were taken from."""
    env: dict[str, str] = {}
    """The variables of --env. The captured environment is stored separately, as a shared blob."""
    umask: int
    limits: dict[str, int] | None = None
    """The submitter's soft limits. See limits.py."""
    threads: int | None = None
    """The size of numerical libraries' thread pools. `Spec.of` holds it to the job's --cpus."""
    signal_to: validation.Recipient | None = None

    def trial(self) -> tuple[object, ...]:
        """Returns what tells a sweep's jobs apart. Their parameters are among the variables."""
        return tuple(self.command), self.cwd, tuple(sorted(self.env.items()))


class Spec(GivenSpec):
    """What a host needs to start the job. The service derives these fields from the options."""

    warm: Warm | None = None
    image: str | None = None
    tasks: int | None = None
    output: str | None = None
    error: str | None = None
    time_s: float | None = None
    grace_s: float
    signal: str | None = None
    on_timeout: str | None = None
    resumable: bool | None = None
    retry_oom: bool | None = None
    """None leaves it to the request: a job that has a --vram runs again."""
    spare_vram: bool = False
    """Whether to keep frameworks from taking VRAM that they do not use, even on a whole card."""

    @classmethod
    def of(cls, given: GivenSpec, options: Options) -> Self:
        auto, threads = options.vram == "auto", options.threads
        derived = options.values_for("spec") | {
            "threads": threads and min(threads, max(1, given.threads or threads)),
            "retry_oom": options.retry_oom,
            "spare_vram": auto,
        }
        return cls.model_validate({name: getattr(given, name) for name in _GIVEN_FIELDS} | derived)


_GIVEN_FIELDS = tuple(GivenSpec.model_fields)


class Dependencies(Model):
    after: list[int] = []
    after_any: list[int] = []
    after_failure: list[int] = []
    after_start: list[int] = []


class NewJob(NamedTuple):
    """A checked job, ready for the store."""

    spec: Spec
    params: Mapping[str, str] | None
    origin: str
    """The line or item that the job came from, which error messages name."""
    name: str
    options: Options
    shape: Shape
    environment: str | None
    sources: str | None
    snapshot: str | None
    payloads: Sequence[str] = ()
    script: str | None = None
    upload: str | None = None
    dependencies: Dependencies | None = None
    uid: int | None = None
    """In shared mode, the owner's uid. A host on which the owner has another refuses the job."""

    def deadline_at(self, now: float) -> float | None:
        deadline = self.options.deadline
        if isinstance(deadline, timedelta):
            return now + deadline.total_seconds()
        return deadline.timestamp() if deadline else None


class Payload(Model):
    """An upload, or the pickled function, arguments or result of a call. Daemons see only bytes."""

    size: int
    data: str | None = None
    """The bytes of a small payload, in base64."""
    host: str | None = None
    """The host that keeps a large payload."""
    key: str = ""
    """What tells it from other large ones: a digest of its bytes, or a result's member token."""
