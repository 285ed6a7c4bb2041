"""The options of a job. One name serves as flag and as Python keyword."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from broker.errors import InputError
from broker.specs import OnLost, Request
from broker.text import quoted
from broker.units import parse_moment, parse_size
from broker.validation import (
    Capabilities,
    Duration,
    Label,
    Pairs,
    Priority,
    Size,
    first_problem,
    number,
    one_of,
    whole_number,
)

_PINNING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def _variables(pairs: dict[str, str]) -> dict[str, str]:
    for name, value in pairs.items():
        if not name or "=" in name or "\0" in name + value:
            raise InputError(f"{quoted(name)} cannot be set. Leave out '=' and NUL characters.")
        if name in _PINNING_VARIABLES:
            raise InputError(f"vramq sets {name} itself. Choose cards with --gpus and --gpu-type.")
    return pairs


def _folder(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.path.isdir(os.path.expanduser(value)):
        raise InputError(f"{quoted(value)} is not a folder. Create it, or give another.")
    return os.path.abspath(os.path.expanduser(value))


def _size_or_auto(value: object) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else parse_size(value)


def _job_words(value: object) -> tuple[str, ...]:
    """From an id, a Job, a group's name, or several of those."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(str(getattr(item, "id", item)) for item in items)


def _above_zero(seconds: float) -> float:
    if seconds == 0:
        raise InputError("a limit of zero would end the job at once. Leave it out for no limit.")
    return seconds


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    gpus: Annotated[int, whole_number(0, 64)] = 1
    vram: Annotated[int | Literal["auto"], BeforeValidator(_size_or_auto)] | None = None
    cpus: Annotated[float, number(0.001, 100_000)] | None = None
    mem: Size | None = None
    gpu_type: Label | None = None
    require: Capabilities = {}
    host: Label | None = None
    nodes: Annotated[int, whole_number(1, 512)] = 1
    shard_layers: Annotated[int, whole_number(1, 100_000)] | None = None
    model_size: Size | None = None
    model: Label | None = None

    priority: Priority = 3
    time: Annotated[Duration, AfterValidator(_above_zero)] | None = None
    begin: Annotated[datetime | timedelta, BeforeValidator(parse_moment)] | None = None
    deadline: Annotated[datetime | timedelta, BeforeValidator(parse_moment)] | None = None
    preemptible: bool = False
    grace: Duration = 30
    retries: Annotated[int, whole_number(0, 1000)] = 0
    on_lost: Annotated[OnLost, one_of(*get_args(OnLost))] = "requeue"
    retry_oom: bool | None = None
    enforce: bool = False
    stall: Annotated[Duration, AfterValidator(_above_zero)] | None = None

    after: Annotated[tuple[str, ...], BeforeValidator(_job_words)] = ()
    after_any: Annotated[tuple[str, ...], BeforeValidator(_job_words)] = ()
    max_running: Annotated[int, whole_number(1, 1_000_000)] | None = None

    name: Label | None = None
    owner: Label | None = None
    group: Label | None = None
    key: Label | None = None

    env: Annotated[Pairs, AfterValidator(_variables)] = {}
    no_env: bool = False
    cwd: Annotated[str, BeforeValidator(_folder)] | None = None
    snapshot: bool = False
    prepare: str | None = None
    shell: bool = False
    force: bool = False

    @model_validator(mode="after")
    def _cards_need_gpus(self) -> Self:
        if self.gpus == 0 and (self.vram or self.gpu_type):
            option = "--vram" if self.vram else "--gpu-type"
            raise InputError(f"A job with --gpus 0 sees no GPU. Drop {option}, or ask for a GPU.")
        if self.max_running and not self.group:
            raise InputError("--max-running caps a group. Give --group, or make a sweep.")
        return self

    @model_validator(mode="after")
    def _gangs_make_sense(self) -> Self:
        if bool(self.shard_layers) != bool(self.model_size):
            raise InputError("--shard-layers and --model-size go together. Give both.")
        if self.shard_layers and (self.vram or self.gpus != 1 or self.nodes != 1):
            raise InputError(
                "Shards get the cards that they need. Drop --vram, --gpus and --nodes."
            )
        if self.nodes > 1 and self.host:
            raise InputError("--host names one host, and --nodes needs several. Use --require.")
        return self

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Options that are None take their default."""
        chosen = {k: v for k, v in given.items() if v is not None or k not in cls.model_fields}
        try:
            return cls.model_validate(chosen)
        except ValidationError as error:
            raise first_problem(error, cls.model_fields) from None

    @classmethod
    def accepts(cls, name: str, value: object) -> bool:
        """Whether the value suits that option, whatever the other options are."""
        try:
            cls.model_validate({name: value})
        except ValidationError as error:
            return not any(problem["loc"] for problem in error.errors())
        return True

    def request(self) -> Request:
        cores = self.cpus or (1 if self.gpus == 0 else 0)
        return Request(
            gpus=self.gpus,
            vram_mb=None if self.vram == "auto" else self.vram,
            auto=self.vram == "auto",
            millicores=round(cores * 1000),
            mem_mb=self.mem or 0,
            gpu_type=self.gpu_type,
            require=self.require,
            host=self.host,
            time_s=self.time,
            nodes=self.nodes if self.nodes > 1 else None,
            shard_layers=self.shard_layers,
            model_size_mb=self.model_size,
            model=self.model,
        )
