"""Brings a store of an earlier release to today's format. No other code knows an earlier one.

The first step shuts out the earlier release, and today's stays out until the last step is done.
The store notes the current step, and each can be taken again, so a kill does no harm.
"""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator

from vramq.broker.errors import OlderFormatError
from vramq.broker.host.home import Home
from vramq.broker.store import Store, keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.migration import old_jobs, store_copy, to_format_2

Say = Callable[[str], None]

_PROGRESS_INTERVAL_S = 1
_POLL_S = 0.1


def is_needed(connection: Connection) -> bool:
    try:
        connection.open()
    except OlderFormatError:
        return True
    return False


def migrate(url: str, home: Home, say: Say, before: Callable[[], None] = lambda: None) -> None:
    """Migrates the store if it needs that. Calls `before` once nothing stands in the way."""
    with contextlib.closing(Store(url)) as store:
        if not is_needed(store.connection):
            return
        store.connection.open(to_migrate=True)
        if int(store.connection.command("HGET", keys.META, "format")) < keys.FORMAT:
            old_jobs.check_none_needs_its_release(store)
            old_jobs.await_warm_calls(store, say)
        before()
        say(f"Migrating the store to format {keys.FORMAT}. Running jobs go on.")
        _take_steps(store, home, say)
        say("The store is migrated. Upgrade the other hosts, which are away until then.")


def _take_steps(store: Store, home: Home, say: Say) -> None:
    token = secrets.token_hex(16)
    # Each step yields its progress after every batch.
    steps: dict[str, Callable[[], Iterator[str]]] = {
        "copy": lambda: store_copy.keep(store.connection, home, say),
        "keys": lambda: to_format_2.convert_keys(store),
        "jobs": lambda: to_format_2.convert_jobs(store),
    }
    following = dict(zip(steps, [*[*steps][1:], ""], strict=True))

    def hold(finished: str = "") -> str | None:
        step: str | None = store.connection.script(
            "migration/hold", token, finished, following.get(finished, "")
        )
        return step

    step, progress_due = hold(), 0.0
    while step:
        for progress in steps[step]() if step in steps else _wait_for_another():
            if time.monotonic() >= progress_due:
                progress_due = time.monotonic() + _PROGRESS_INTERVAL_S
                say(progress)
            if (current := hold()) != step:
                break
        else:
            current = hold(finished=step)
        step = current


def _wait_for_another() -> Iterator[str]:
    while True:
        time.sleep(_POLL_S)
        yield "Waiting for an earlier migration to finish, or for its lease to end."
