"""The conversions from format 1, which releases 0.2.0 and 0.3.0 wrote. Each is safe to repeat.

Writes that take memory go through scripts, so that a store over its maxmemory is converted too.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from vramq.broker.model.states import STATES
from vramq.broker.store import Store, keys
from vramq.broker.store.connection import Connection
from vramq.broker.store.usage import day_offset_ms

_KEYS_PER_BATCH = 5000
_JOBS_PER_BATCH = 500
_OLD_WARM_PROCESSES = keys.PREFIX + "residents:"
_OLD_UPLOAD = keys.PREFIX + "upload:"
_DIGEST = re.compile("[0-9a-f]{32}")
_EXPIRING_BY_UPTIME = (keys.PEAKS, keys.RUN_TIME, keys.GATE, keys.DELIVERY, keys.REPLIES)


def convert_keys(store: Store) -> Iterator[str]:
    """Converts all but the jobs' records, and lists the jobs for `convert_jobs`."""
    connection = store.connection
    connection.script("migration/queue", _last_ran(connection), day_offset_ms())
    cursor = 0
    while True:
        cursor, names = connection.command(
            "SCAN", cursor, "MATCH", f"{keys.PREFIX}*", "COUNT", _KEYS_PER_BATCH
        )
        for name in names:
            _convert_key(connection, name)
        yield "Converting the store's keys."
        if cursor == 0:
            break

    indexes = [keys.STATE + state for state in STATES]
    yield from _give_groups_their_caps(store, store.jobs.in_states(STATES))
    for submission in connection.command("SMEMBERS", keys.ADMITTING):
        yield from _convert_submission(connection, submission)
    while store.submissions.admit_leftovers():
        yield "Creating the jobs of a submission that was committed."
    connection.together([("ZUNIONSTORE", keys.MIGRATING, len(indexes), *indexes)])


def convert_jobs(store: Store) -> Iterator[str]:
    connection, is_shared = store.connection, store.mode.is_shared()
    last_ran, total = _last_ran(connection), sum(store.jobs.counts().values())
    hosts = store.hosts.inventories()
    cards = json.dumps({c.uuid: [c.model, c.capacity_mb] for host, _ in hosts for c in host.cards})
    while batch := connection.command("ZRANGE", keys.MIGRATING, 0, _JOBS_PER_BATCH - 1):
        texts = connection.command("MGET", *(keys.SPEC + id for id in batch))
        specs = {int(id): _object(text) for id, text in zip(batch, texts, strict=True)}
        if is_shared:
            store.control.give_uids({id: spec.get("uid") for id, spec in specs.items()})
        targets = [(id, _new_spec(spec)) for id, spec in specs.items()]
        connection.script("migration/jobs", json.dumps(targets), last_ran, cards)
        left = connection.command("ZCARD", keys.MIGRATING)
        yield f"Converted {total - left:,} of {total:,} jobs."
    connection.script("migration/hosts")


def _last_ran(connection: Connection) -> int:
    """Returns when the queue was last known to run. The clock may be wrong as it is migrated."""
    beats = [
        ("HGET", keys.HOST + name, "last_heartbeat")
        for name in connection.command("SMEMBERS", keys.HOSTS)
    ]
    now = connection.now()
    return min(now, max(map(int, filter(None, connection.commands(beats))), default=now))


def _convert_key(connection: Connection, name: str) -> None:
    if name.startswith(_OLD_WARM_PROCESSES):
        pool = name.removeprefix(_OLD_WARM_PROCESSES)
        # SCAN may return a key twice.
        connection.commands([("RENAME", name, keys.WARM_PROCESSES + pool)], may_fail=True)
    elif name.startswith(keys.POOL):
        if template := _object(connection.command("HGET", name, "template")):
            row = template["row"]
            uid = _object(row["spec"]).get("uid")
            row["fields"] |= {"on_lost": "wait", **({"uid": uid} if uid else {})}
            connection.together([("HSET", name, "template", json.dumps(template))])
    elif name.startswith(keys.CELERY):
        # These messages name a task that is gone. A worker finds its members without them.
        if connection.command("TYPE", name) == "list":
            connection.command("DEL", name)
    elif name.startswith(_EXPIRING_BY_UPTIME) and (left_ms := connection.command("PTTL", name)) > 0:
        connection.together([("ZADD", keys.EXPIRING, left_ms, name), ("PERSIST", name)])


def _give_groups_their_caps(store: Store, ids: list[int]) -> Iterator[str]:
    """Release 0.2.0 kept --max-running with each job. Now the latest one applies to its group."""
    caps = {}
    rows = store.reports.fields(ids, "owner", "group", "max_running")
    for number, (_, owner, group, cap) in enumerate(rows, 1):
        if cap:
            caps[f"{owner}\n{group}"] = cap
        if number % _KEYS_PER_BATCH == 0:
            yield f"Read {number:,} of {len(ids):,} jobs."
    for group, cap in caps.items():
        timer = "ZADD", keys.DELAYS, 0, f"slots:{group}"
        store.connection.together([timer, ("HSETNX", keys.CAPS, group, cap)])


def _convert_submission(connection: Connection, submission: str) -> Iterator[str]:
    """Converts a submission that was committed, and whose jobs were not all created."""
    staged = keys.STAGED + submission
    numbers = [int(field) for field in connection.command("HKEYS", staged) if field.isdigit()]
    for number in numbers:
        chunk = _object(connection.command("HGET", staged, number))
        rows = chunk.get("jobs", [])
        for row in rows:
            row["copies"] = row.pop("twins", row.get("copies", []))
        values = {str(value) for row in rows for value in row["fields"].values()}
        for value in filter(_DIGEST.fullmatch, values):
            if text := connection.command("GET", _OLD_UPLOAD + submission + value):
                connection.together([("HSET", staged, f"blob:{value}", text)])
        connection.together([("HSET", staged, number, json.dumps(chunk))])
        yield "Converting a submission that was committed."
    connection.together([("HSET", staged, "left", len(numbers), "next", min(numbers, default=2))])
    connection.command("PERSIST", keys.RECEIPT + submission)


def _new_spec(spec: dict[str, Any]) -> str | bool:
    """Returns False if the spec stays as it is."""
    before = json.dumps(spec)
    call = spec.get("call") or {}
    if "import_path" in call.get("pickled", {}):
        call["import_path"] = call["pickled"].pop("import_path")
    # False was the default, except with --vram auto, and now stands for --no-retry-oom.
    if not (spec.get("retry_oom") or spec.get("spare_vram")):
        spec.pop("retry_oom", None)
    after = json.dumps(spec)
    return after != before and after


def _object(text: str | None) -> dict[str, Any]:
    """Reads a stored object. A damaged one is empty, and is left for the scheduler to report."""
    try:
        found = json.loads(text or "")
    except ValueError:
        return {}
    return found if isinstance(found, dict) else {}
