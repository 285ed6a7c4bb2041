"""The settings. Flags come first, then VRAMQ_ variables, the user's file and the machine's file."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    NoDecode,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)
from typing_extensions import Self

from vramq.broker import notifications
from vramq.broker.errors import InputError, suggestion
from vramq.broker.home import SHARED_HOME, SHARED_HOME_LINK, Home
from vramq.broker.machine import default_name
from vramq.broker.options import PRESET_OPTIONS, Options
from vramq.broker.policy import Order, Policy, Strategy
from vramq.broker.text import quoted
from vramq.broker.units import parse_bytes, parse_duration, parse_size
from vramq.broker.validation import label, number, one_of, printable_pairs, whole_number

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Size = Annotated[int, BeforeValidator(parse_size)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Capabilities = Annotated[dict[str, str], BeforeValidator(printable_pairs)]

MACHINE_FILE = Path("/etc/vramq.toml")
_MOST_FAKE_GPUS = 64
_API_SCHEMES = ("https://", "http+unix://")
_HTTPS_URL = re.compile(
    r"https://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,4}|:[1-6][0-9]{4})?/?", re.ASCII
)


def xdg_folder(kind: str, default: str) -> Path:
    return Path(os.environ.get(f"XDG_{kind}_HOME") or Path.home() / default) / "vramq"


def settings_files() -> list[Path]:
    if os.environ.get("VRAMQ_NO_CONFIG"):
        return []
    return [xdg_folder("CONFIG", ".config") / "config.toml", MACHINE_FILE]


def fake_sizes(text: str) -> list[int]:
    """Returns the MiB of each card in a list like `2x24G,1x80G`."""
    sizes: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(?:([1-9][0-9]{0,3})\s*[xX]\s*)?([0-9.]+[^xX]*)", part)
        if not match or (part.strip().isdecimal() and int(part) <= _MOST_FAKE_GPUS):
            raise InputError(f"{quoted(text)} is not a list of cards. Write it like 2x24G,1x80G.")
        sizes += [parse_size(match[2])] * int(match[1] or 1)
    if len(sizes) > _MOST_FAKE_GPUS:
        raise InputError(f"{quoted(text)} lists too many cards. Declare {_MOST_FAKE_GPUS} at most.")
    return sizes


def _fake_gpus(text: str) -> str:
    fake_sizes(text)
    return text


def _home(path: Path) -> Path:
    if not str(path).isprintable():
        raise InputError(f"{quoted(path)} holds unprintable characters. Choose another folder.")
    return Path(os.path.expanduser(path)).resolve()


def _url(text: str) -> str:
    if not text.startswith(("redis://", "rediss://", "unix://", *_API_SCHEMES)):
        # The message leaves out the URL, since it may hold a password.
        raise InputError(
            "it must start with redis://, rediss://, unix://, https:// or http+unix://."
        )
    if text.startswith("https://") and not _HTTPS_URL.fullmatch(text):
        raise InputError("write it like https://HOST:PORT, and put the token in VRAMQ_API_TOKEN.")
    return text


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", text):
        raise InputError(f"{quoted(text)} cannot name a host. Use letters, digits, '.', '_', '-'.")
    return text


def _address(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._:-]{1,253}", text):
        raise InputError(f"{quoted(text)} is not an address. Give this host's IP or DNS name.")
    return text


def _admins(entries: list[str]) -> list[str]:
    names = [entry.strip() for entry in entries if entry.strip()]
    for name in names:
        if "," in name or not name.isprintable():
            raise InputError(f'{quoted(name)} is not one name. Write it like ["ada", "@staff"].')
    return names


def _notify_hosts(entries: list[str]) -> list[str]:
    hosts = [entry.strip() for entry in entries if entry.strip()]
    for host in hosts:
        if not re.fullmatch(r"@[\w.-]+|([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]+)?", host):
            raise InputError('give each as a bare host, like "hooks.slack.com" or "@example.org".')
    return hosts


def _presets(presets: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    for name, options in presets.items():
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(
                f"{quoted(name)} cannot be a name. Use letters, digits, '.', '_', '-'."
            )
        if unknown := sorted(options.keys() - PRESET_OPTIONS):
            fix = suggestion(unknown[0], PRESET_OPTIONS)
            raise InputError(f"a preset cannot give {quoted(unknown[0])}. {fix}")
        Options.parse(options)
    return presets


def _smtp_url(text: str) -> str:
    if not re.fullmatch(r"smtps?://([^\s/?#]+@)?[\w.-]+(:[0-9]{1,5})?/?", text):
        raise InputError("write it like smtp://HOST:25, or smtps://USER:PASSWORD@HOST:465.")
    notifications.check_port(text)
    return text


def _limit(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise InputError("a limit of zero would end each job at once. Leave it out for no limit.")
    return seconds


def _turn(value: object) -> float:
    seconds = parse_duration(value)
    if not seconds:
        raise InputError("a job would yield before it has done anything. Give at least 1s.")
    return seconds


def _token(text: str) -> str:
    if not re.fullmatch(r"\w+", text.strip(), re.ASCII):
        raise InputError("that is not a token. Copy the line that `vramq token create` printed.")
    return text.strip()


def _log_size(value: object) -> int:
    size = parse_bytes(value)
    if size < 4 << 10:
        raise InputError(f"{quoted(value)} would not hold a traceback. Give at least 4K.")
    return size


def _joined(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _split(value: object) -> object:
    """Splits a variable, which holds `K=V,K=V`, or a JSON list if a value has a comma."""
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.startswith("[") else value.split(",")


def _default_home() -> Path:
    # Home folders are often shared between hosts, and state must not be.
    return xdg_folder("STATE", ".local/state") / default_name()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="VRAMQ_", env_ignore_empty=True, extra="forbid", frozen=True
    )

    url: Annotated[str, AfterValidator(_url)] | None = Field(default=None, repr=False)
    home: Annotated[Path, AfterValidator(_home)] = Field(default_factory=_default_home)

    strategy: Annotated[Strategy, BeforeValidator(one_of(*get_args(Strategy)))] = "auto"
    order: Annotated[Order, BeforeValidator(one_of(*get_args(Order)))] = "smart"
    # Too short spends the cards on saving and restoring; too long keeps short jobs waiting.
    min_turn: Annotated[float, BeforeValidator(_turn)] = Field(1800, validate_default=False)
    max_gpus_per_owner: Annotated[float, BeforeValidator(number(0.01, 1e6))] | None = None
    max_vram_per_owner: Size | None = None
    admins: Annotated[list[str], BeforeValidator(_split), AfterValidator(_admins), NoDecode] = []
    default_time: Annotated[float, BeforeValidator(_limit)] | None = None
    max_time: Annotated[float, BeforeValidator(_limit)] | None = None
    max_priority: Annotated[int, BeforeValidator(whole_number(1, 5))] | None = None
    max_queued_per_owner: Annotated[int, BeforeValidator(whole_number(1, 10**9))] | None = None
    presets: Annotated[dict[str, dict[str, Any]], AfterValidator(_presets)] = {}
    notify_hosts: Annotated[
        list[str], BeforeValidator(_split), AfterValidator(_notify_hosts), NoDecode
    ] = []
    smtp_url: Annotated[str, AfterValidator(_smtp_url)] | None = Field(default=None, repr=False)
    smtp_from: Annotated[str, AfterValidator(label)] | None = None
    # Too low loads Redis; too high leaves outside use of a card unseen for longer.
    heartbeat_s: Annotated[float, BeforeValidator(number(0.05, 3600))] = 2
    # Too low starts second copies after a network hiccup; too high delays recovery.
    offline_after_s: Annotated[float, BeforeValidator(number(0.2, 1e7))] = 120
    # Too short takes results away before anyone has looked; too long fills Redis and the disk.
    keep_for: Duration = Field(default=30 * 86400, validate_default=False)
    enforce: bool = False
    # everysec is quicker on a slow disk, but a power cut may take the last second of jobs.
    appendfsync: Annotated[str, BeforeValidator(one_of("always", "everysec"))] = "always"

    # Too short flags jobs that wait for their data; too long leaves a hung job unnoticed.
    stall_after: Duration = Field(default=600, validate_default=False)
    # Too low cuts the logs of long runs; too high lets a job that prints without end fill the disk.
    max_log_size: Annotated[int, BeforeValidator(_log_size)] = Field(
        1 << 30, validate_default=False
    )
    name: Annotated[str, AfterValidator(_host_name)] = Field(default_factory=default_name)
    address: Annotated[str, AfterValidator(_address)] | None = None
    models: Annotated[list[str], BeforeValidator(_split), NoDecode] = []
    devices: Annotated[str, BeforeValidator(_joined)] | None = None
    fake_gpus: Annotated[str, AfterValidator(_fake_gpus)] | None = None
    max_jobs: Annotated[int, BeforeValidator(whole_number(1, 4096))] | None = None
    capabilities: Annotated[Capabilities, BeforeValidator(_split), NoDecode] = {}
    device_filter: bool = False

    api_listen: str | None = None
    api_certificate: Annotated[Path, AfterValidator(Path.absolute)] | None = None
    api_key: Annotated[Path, AfterValidator(Path.absolute)] | None = None
    api_token: Annotated[str, AfterValidator(_token)] | None = Field(default=None, repr=False)
    api_ca: Annotated[Path, AfterValidator(Path.expanduser)] | None = None

    flower_address: str = "127.0.0.1"
    flower_port: Annotated[int, BeforeValidator(whole_number(0, 65535))] = 5555
    flower_password: str | None = Field(default=None, repr=False)

    def policy(self) -> Policy:
        values = {name: getattr(self, name) for name in Policy.model_fields}
        lists = {name: ",".join(values[name]) for name in ("admins", "notify_hosts")}
        presets = json.dumps(self.presets, default=str) if self.presets else ""
        return Policy.model_validate(values | lists | {"presets": presets})

    @property
    def sends_mail(self) -> bool:
        return self.smtp_url is not None

    @property
    def is_remote(self) -> bool:
        """Tells whether the queue is reached over TLS, from a machine that may lack its files."""
        return bool(self.url and self.url.startswith("https://"))

    def api_url(self) -> str | None:
        """Returns the URL of the API through which to use the queue, or None to use its Redis."""
        if self.url:
            return self.url if self.url.startswith(_API_SCHEMES) else None
        shared = self.shared_home()
        is_daemon = shared and shared.path == self.home and shared.belongs_to_caller
        return shared.api_url if shared and not is_daemon else None

    def shared_home(self) -> Home | None:
        """Returns the folder of this host's shared queue, unless the user has a private queue."""
        if Home(self.home).is_shared:
            return Home(self.home)
        if self.home != _home(_default_home()) or os.path.exists(self.home / "daemons/layout.json"):
            return None
        homes = (Home(path.resolve()) for path in (SHARED_HOME_LINK, SHARED_HOME))
        return next((home for home in homes if home.is_shared), None)

    @field_validator("keep_for")
    @classmethod
    def _leave_time_to_look(cls, seconds: float) -> float:
        if seconds < 1:
            raise InputError("a job would be gone before its end is seen. Give at least 1s.")
        return seconds

    @model_validator(mode="after")
    def _leave_time_for_heartbeats(self) -> Self:
        if self.offline_after_s < 2 * self.heartbeat_s:
            raise InputError(
                f"offline_after_s ({self.offline_after_s:g}) would call healthy hosts offline. "
                f"Make it at least twice heartbeat_s ({self.heartbeat_s:g})."
            )
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.default_time and self.max_time and self.default_time > self.max_time:
            raise InputError("default_time is longer than max_time. Shorten it.")
        if bool(self.api_certificate) != bool(self.api_key):
            raise InputError("api_certificate and api_key go together. Give both, or neither.")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        files = (InitSettingsSource(settings_cls, read_file(path)) for path in cls.files())
        return (init_settings, env_settings, *files)

    @classmethod
    def files(cls) -> list[Path]:
        return settings_files()


class _UsersSettings(Settings):
    @classmethod
    def files(cls) -> list[Path]:
        return [path for path in settings_files() if path != MACHINE_FILE]


def read_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Fix or remove it.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests its lists too deeply. Correct that line.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def load_settings(**flags: Any) -> Settings:
    """Loads the settings. A flag that is None or an empty tuple counts as not given."""
    given = {key: value for key, value in flags.items() if value is not None and value != ()}

    def source(key: str) -> str:
        if key in given:
            return key.replace("_", "-")
        variable = f"VRAMQ_{key.upper()}"
        if os.environ.get(variable):
            return variable
        files = [path for path in settings_files() if key in read_file(path)]
        return f"{quoted(key)} in {files[0]}" if files else key

    try:
        return Settings(**given)
    except (ValidationError, InputError) as error:
        # An admin's mistake in the machine's file must not lock the users out of a shared queue.
        with contextlib.suppress(ValidationError, InputError):
            if os.geteuid() != 0 and (settings := _UsersSettings(**given)).api_url():
                return settings
        if isinstance(error, InputError):
            raise
        raise _first_problem(error, source) from None


def _first_problem(error: ValidationError, source: Callable[[str], str]) -> InputError:
    """Puts pydantic's first complaint on one line. `source` tells where a setting came from."""
    problem: Any = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    if not problem["loc"]:
        return InputError(str(cause or problem["msg"]))
    key = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return InputError(f"{source(key)} is unknown. {suggestion(key, Settings.model_fields)}")
    detail = cause or f"{quoted(problem['input'])} is not allowed. {problem['msg']}."
    return InputError(f"{source(key)}: {detail}")


def home_only_settings() -> Settings:
    """Loads the settings, or only `home` if some are wrong, so that daemons can be stopped."""
    try:
        return load_settings()
    except InputError:
        homes = [os.environ.get("VRAMQ_HOME")]
        for path in settings_files():
            with contextlib.suppress(InputError):
                homes.append(read_file(path).get("home"))
        home = next(filter(None, homes), _default_home())
        return Settings.model_construct(home=_home(Path(str(home))))
