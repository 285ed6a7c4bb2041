"""Replaces this host's passwords and certificates.

`rotate` only leaves a request, which the next start of the daemons carries out. So no daemon ever
runs with other secrets than those on the disk, wherever a rotation is interrupted.
"""

import contextlib
import time
from pathlib import Path

from vramq.broker.errors import Error
from vramq.broker.host.home import Home, write_atomically
from vramq.broker.store import Store


def ask(home: Home, by: str) -> None:
    write_atomically(_request(home), by)


def drop_secrets_if_asked(home: Home) -> bool:
    """Call this only while no daemon runs. Each makes a new secret when it finds none."""
    if not _request(home).exists():
        return False
    passwords = (home.path / "secrets" / name for name in ("redis", "flower"))
    for path in (*passwords, home.redis_certificate, home.api_certificate):
        path.unlink(missing_ok=True)
    return True


def finish(home: Home, private_store: Store | None) -> None:
    if private_store:
        # Their jobs must not count as lost, however long the admin takes to join them again.
        private_store.hosts.send_all_away("must join again, since the secrets were rotated")
        private_store.audit.record(_request(home).read_text(), "rotated the secrets")
    with contextlib.suppress(OSError, Error):
        write_atomically(home.outside("rotated"), str(round(1000 * time.time())))
    _request(home).unlink()


def ask_again_if_undone(home: Home, copied_at: int) -> bool:
    """A folder that was put back may hold secrets that have been replaced since."""
    with contextlib.suppress(OSError, ValueError, Error):
        if int(home.outside("rotated").read_text()) > copied_at:
            ask(home, "vramq")
            return True
    return False


def _request(home: Home) -> Path:
    return home.path / "secrets" / "rotate"
