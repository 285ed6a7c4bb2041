"""The stack's options, which `up` saves for the watchdog and for the next start."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from vramq.broker.config.settings import SETTINGS, Settings, settings_files
from vramq.broker.host import cuda
from vramq.broker.host.home import Home, write_atomically
from vramq.broker.host.state_files import StateFile

_FILES = ("layout.json", "layout.copy.json")
_NOT_FOR_DAEMONS = {"url", "home", "api_token", "api_ca"}
DAEMON_VARIABLES = frozenset(
    {f"VRAMQ_{key.upper()}" for key in SETTINGS.keys() - _NOT_FOR_DAEMONS} | {cuda.VISIBLE_DEVICES}
)
# The daemons need these to install Redis, to send notifications, or to load NVIDIA's library.
_OF_THE_MACHINE = (
    *("LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
)
# These lead to the caller's own programs, settings and models, so no other account gets them.
_OF_THE_CALLER = (
    *("PATH", "PYTHONPATH", "TZ", "VRAMQ_NO_CONFIG"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME"),
    *("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"),
)


def daemon_variables() -> dict[str, str]:
    """Returns the variables in the caller's environment that apply to the daemons."""
    # A stack that a job starts must not inherit that job's choice of cards.
    names = DAEMON_VARIABLES - ({cuda.VISIBLE_DEVICES} if "VRAMQ_TOKEN" in os.environ else set())
    return {name: os.environ[name] for name in sorted(names) if name in os.environ}


@dataclass(frozen=True)
class StackOptions(StateFile):
    worker: bool = True
    flower: bool = True
    scheduler: bool = True
    listen: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    """The settings that were given as flags."""

    variables: dict[str, str] = field(default_factory=dict)
    inherited: dict[str, str] = field(default_factory=dict, compare=False)
    """The other variables that the daemons need. They differ by shell, and restart nothing."""
    files: str = ""
    """A digest of the settings files, which the daemons read themselves."""
    appendfsync: str = "always"
    url: str | None = None
    """The URL of the user's own Redis, or None for the private one."""
    name: str = ""
    """The name under which the agent registers."""

    @classmethod
    def saved(cls, home: Home) -> "StackOptions | None":
        for name in _FILES:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
                return cls.loads((home.path / "daemons" / name).read_text())
        return None

    @classmethod
    def repair(cls, home: Home, say: Callable[[str], None]) -> None:
        """Reports a damaged options file, and restores it from its copy if there is one."""
        path = home.path / "daemons" / _FILES[0]
        try:
            cls.loads(path.read_text())
        except FileNotFoundError:
            path.with_name(_FILES[1]).unlink(missing_ok=True)
        except ValueError:
            if options := cls.saved(home):
                options.save(home)
                say(f"{path} was damaged, and has been restored from its copy.")
            else:
                path.unlink()
                say(f"{path} was damaged, and the options of `up` are lost. Give them again.")

    def save(self, home: Home) -> None:
        for name in _FILES:
            write_atomically(home.folder("daemons") / name, self.dumps())

    def after(
        self, earlier: "StackOptions", settings: Settings, *, running: bool
    ) -> "StackOptions":
        """Returns these options merged with the earlier ones and with the caller's environment.

        Flags and --listen last until they are reset, so that adding one option drops no other.
        Variables and left-out roles last while the stack runs.
        """
        flags = earlier.flags | self.flags
        variables = (earlier.variables if running else {}) | daemon_variables()
        roles_from = earlier if running and self == StackOptions() else self
        texts = [path.read_bytes() for path in settings_files() if path.is_file()]
        return replace(
            self,
            worker=roles_from.worker,
            flower=roles_from.flower,
            scheduler=roles_from.scheduler,
            listen=self.listen or (None if settings.url else earlier.listen),
            flags=flags,
            variables=variables,
            inherited=(earlier.inherited if running else {}) | inherited_variables(),
            files=hashlib.sha256(b"\0".join(texts)).hexdigest(),
            appendfsync=variables.get("VRAMQ_APPENDFSYNC") or settings.appendfsync,
            url=settings.url,
            name=flags.get("name") or variables.get("VRAMQ_NAME") or settings.name,
        )

    def roles(self) -> list[str]:
        wanted = {
            "redis": not self.url,
            "scheduler": self.scheduler,
            "api": True,
            "agent": self.worker,
            "flower": self.flower,
        }
        return [role for role, is_wanted in wanted.items() if is_wanted]

    def environment(self) -> dict[str, str]:
        """Returns the options as variables for the daemons, which keeps them out of `ps`."""
        settings = self.flags | {"url": self.url or "", "name": self.name}
        variables = self.inherited | self.variables
        return variables | {
            f"VRAMQ_{key.upper()}": json.dumps(value) if isinstance(value, list) else str(value)
            for key, value in settings.items()
        }

    def as_flags(self) -> list[str]:
        """Returns the flags of `up` that ask for these options."""
        words = []
        for key, value in (self.flags | {"listen": self.listen}).items():
            flag = "--capability" if key == "capabilities" else f"--{key.replace('_', '-')}"
            for item in value if isinstance(value, list) else [value]:
                if item:
                    words += [flag, str(item)]
        if not self.worker:
            words.append("--no-worker")
        if not self.flower:
            words.append("--no-flower")
        if not self.scheduler:
            words.append("--no-scheduler")
        return words


def inherited_variables(*, to_another_account: bool = False) -> dict[str, str]:
    """Returns what the daemons need besides settings. A proxy's URL may hold a password."""
    names = _OF_THE_MACHINE if to_another_account else _OF_THE_MACHINE + _OF_THE_CALLER
    return {name: os.environ[name] for name in names if name in os.environ}
