"""The settings. Flags come first, then VRAMQ_ variables, the user's file and the machine's file.

Importing pydantic-settings would make every command a quarter slower, so this module loads them.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

import tomli
from platformdirs import user_config_path, user_state_path

from vramq.broker.config import setting_values as parse
from vramq.broker.config.options import OPTIONS
from vramq.broker.config.validation import label, number, one_of, whole_number, yes_or_no
from vramq.broker.errors import InputError, suggestion
from vramq.broker.host.home import Home, default_name, shared_home_of_host
from vramq.broker.model.constants import Order, Strategy, Visibility
from vramq.broker.model.policy import Policy
from vramq.broker.text import quoted
from vramq.broker.units import parse_duration

MACHINE_FILE = Path("/etc/vramq.toml")


def settings_files() -> list[Path]:
    if os.environ.get("VRAMQ_NO_CONFIG"):
        return []
    return [user_config_path("vramq") / "config.toml", MACHINE_FILE]


def _default_home() -> Path:
    # Home folders are often shared between hosts, and state must not be.
    return parse.home(user_state_path("vramq") / default_name())


def _setting(parser: Callable[[Any], object], default: Any = None, is_secret: bool = False) -> Any:
    """Declares a setting. A default that can be called is called."""
    factory = default if callable(default) else lambda: default
    return field(default_factory=factory, repr=not is_secret, metadata={"parser": parser})


@dataclass(frozen=True)
class Settings:
    url: str | None = _setting(parse.url, is_secret=True)
    home: Path = _setting(parse.home, _default_home)

    strategy: Strategy = _setting(one_of(*get_args(Strategy)), "auto")
    order: Order = _setting(one_of(*get_args(Order)), "smart")
    # Too short spends the cards on saving and restoring; too long keeps short jobs waiting.
    min_turn: float = _setting(parse.turn, 1800)
    max_gpus_per_owner: float | None = _setting(parse.CAPS["max_gpus_per_owner"])
    max_vram_per_owner: int | None = _setting(parse.CAPS["max_vram_per_owner"])
    owner_caps: dict[str, dict[str, float]] = _setting(parse.owner_caps, dict)
    admins: list[str] = _setting(parse.admins, list)
    default_vram: int | str | None = _setting(OPTIONS["vram"].parse)
    default_time: float | None = _setting(parse.limit)
    max_time: float | None = _setting(parse.limit)
    max_priority: int | None = _setting(whole_number(1, 5))
    # Too short stops jobs that only load their data; too long leaves forgotten notebooks on cards.
    idle_limit: float | None = _setting(parse.limit)
    colleagues_see: Visibility = _setting(one_of(*get_args(Visibility)), "nothing")
    max_queued_per_owner: int | None = _setting(whole_number(1, 10**9))
    presets: dict[str, dict[str, Any]] = _setting(parse.presets, dict)
    notify_hosts: list[str] = _setting(parse.notify_hosts, list)
    smtp_url: str | None = _setting(parse.smtp_url, is_secret=True)
    smtp_from: str | None = _setting(label)
    # Too low loads Redis; too high leaves outside use of a card unseen for longer.
    heartbeat_s: float = _setting(number(0.05, 3600), 2.0)
    # Too low loses jobs under --on-lost requeue or fail in a hiccup; too high delays recovery.
    offline_after_s: float = _setting(number(0.2, 1e7), 120.0)
    # Too short takes results away before anyone has looked; too long fills Redis and the disk.
    keep_for: float = _setting(parse.keep_for, 30 * 86400)
    enforce: bool = _setting(yes_or_no, False)
    # everysec is quicker on a slow disk, but a power cut may take the last second of jobs.
    appendfsync: str = _setting(one_of("always", "everysec"), "always")

    # Too short flags jobs that wait for their data; too long leaves a hung job unnoticed.
    stall_after: float = _setting(parse_duration, 600)
    # Too low cuts the logs of long runs; too high lets a job that prints without end fill the disk.
    max_log_size: int = _setting(parse.log_size, 1 << 30)
    # Too low removes logs before keep_for; too high leaves less of the disk for other uses.
    log_budget: int | None = _setting(parse.log_size)
    min_uid: int | None = _setting(whole_number(1, 2**32 - 2))
    name: str = _setting(parse.host_name, default_name)
    address: str | None = _setting(parse.address)
    models: list[str] = _setting(parse.strings, list)
    devices: str | None = _setting(parse.joined)
    fake_gpus: str | None = _setting(parse.fake_gpus)
    max_jobs: int | None = _setting(whole_number(1, 4096))
    capabilities: dict[str, str] = _setting(parse.capabilities, dict)
    device_filter: bool = _setting(yes_or_no, False)

    api_listen: str | None = _setting(parse.string)
    api_certificate: Path | None = _setting(parse.path)
    api_key: Path | None = _setting(parse.path)
    api_token: str | None = _setting(parse.token, is_secret=True)
    api_ca: Path | None = _setting(parse.path)

    flower_address: str = _setting(parse.string, "127.0.0.1")
    flower_port: int = _setting(whole_number(0, 65535), 5555)
    flower_password: str | None = _setting(parse.string, is_secret=True)

    given: frozenset[str] = frozenset()
    """The names of the settings that a flag, a variable or a file gave."""

    def __post_init__(self) -> None:
        if self.offline_after_s < 2 * self.heartbeat_s:
            raise InputError(
                f"offline_after_s ({self.offline_after_s:g}) would call healthy hosts offline. "
                f"Make it at least twice heartbeat_s ({self.heartbeat_s:g})."
            )
        if self.default_time and self.max_time and self.default_time > self.max_time:
            raise InputError("default_time is longer than max_time. Shorten it.")
        if bool(self.api_certificate) != bool(self.api_key):
            raise InputError("api_certificate and api_key go together. Give both, or neither.")

    def policy(self) -> Policy:
        values = {name: getattr(self, name) for name in Policy.model_fields}
        lists = {name: ",".join(values[name]) for name in ("admins", "notify_hosts")}
        tables = {
            name: json.dumps(values[name], default=str) if values[name] else ""
            for name in ("presets", "owner_caps")
        }
        return Policy.model_validate(values | lists | tables)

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
            return self.url if self.url.startswith(parse.API_SCHEMES) else None
        shared = self.shared_home()
        is_daemon = shared and shared.path == self.home and shared.belongs_to_caller
        return shared.api_url if shared and not is_daemon else None

    def shared_home(self) -> Home | None:
        """Returns the folder of this host's shared queue, unless the user has a private queue."""
        if Home(self.home).is_shared:
            return Home(self.home)
        if self.home != _default_home() or os.path.exists(self.home / "daemons/layout.json"):
            return None
        return shared_home_of_host()


SETTINGS: dict[str, Callable[[Any], Any]] = {
    each.name: each.metadata["parser"] for each in fields(Settings) if each.metadata
}
"""The parser of each setting, by its name."""


def read_file(path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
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
    try:
        return _load(given, settings_files())
    except InputError:
        # An admin's mistake in the machine's file must not lock the users out of a shared queue.
        own_files = [path for path in settings_files() if path != MACHINE_FILE]
        with contextlib.suppress(InputError):
            if os.geteuid() != 0 and (settings := _load(given, own_files)).api_url():
                return settings
        raise


def home_only_settings() -> Settings:
    """Loads the settings, or only `home` if some are wrong, so that daemons can be stopped."""
    try:
        return load_settings()
    except InputError:
        homes = [os.environ.get("VRAMQ_HOME")]
        for path in settings_files():
            with contextlib.suppress(InputError):
                homes += [value for key, value in read_file(path).items() if key.lower() == "home"]
        home = next(filter(None, homes), None)
        return Settings(home=parse.home(str(home))) if home else Settings()


def _load(flags: Mapping[str, Any], files: Sequence[Path]) -> Settings:
    raw: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for key, value, source in _given(flags, files):
        raw[key], sources[key] = _merged(raw.get(key), value), source
    values = {}
    for key, value in raw.items():
        if key not in SETTINGS:
            raise InputError(f"{sources[key]} is unknown. {suggestion(key, SETTINGS)}")
        try:
            values[key] = SETTINGS[key](value)
        except ValueError as error:
            raise InputError(f"{sources[key]}: {error}") from None
    return Settings(**values, given=frozenset(values))


def _given(flags: Mapping[str, Any], files: Sequence[Path]) -> Iterator[tuple[str, Any, str]]:
    """Yields each name and value with where it comes from. A later one takes precedence."""
    for path in reversed(files):
        for key, value in read_file(path).items():
            yield key.lower(), value, f"{quoted(key)} in {path}"
    for variable, value in os.environ.items():
        prefix, _, key = variable.lower().partition("_")
        if prefix == "vramq" and key in SETTINGS and value:
            yield key, value, variable
    for key, value in flags.items():
        yield key, value, key.replace("_", "-")


def _merged(earlier: Any, later: Any) -> Any:
    """Joins two tables, and otherwise returns the later value."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
