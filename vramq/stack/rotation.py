"""Replaces this host's passwords and certificates.

`rotate` only leaves a request, which the next start of the daemons carries out. So no daemon ever
runs with other secrets than those on the disk, wherever a rotation is interrupted.
"""

from pathlib import Path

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
    _request(home).unlink()


def _request(home: Home) -> Path:
    return home.path / "secrets" / "rotate"
