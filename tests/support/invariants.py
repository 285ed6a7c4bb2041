"""What must hold in the store between any two scripts."""

import json
from collections import Counter, defaultdict

from vramq.broker.model.placements import amounts
from vramq.broker.model.states import ACTIVE_STATES, STATES
from vramq.broker.store import keys

BLOB_FIELDS = (
    "shape",
    "environment",
    "after",
    "sources",
    "snapshot",
    "script",
    "notify",
    "shared_payload",
    "own_payload",
    "upload",
)


def check(store):
    """Call it only while nothing else writes."""
    command = store.connection.command
    ids = sorted(int(key.removeprefix(keys.JOB)) for key in command("KEYS", keys.JOB + "*"))
    jobs = store.jobs.get_all(ids)
    hashes = store.connection.commands([("HGETALL", f"{keys.JOB}{id}") for id in ids])
    rows = dict(zip(ids, hashes, strict=True))
    for state in STATES:
        assert store.jobs.in_states([state]) == [job.id for job in jobs if job.state == state]
        singles = [job.id for job in jobs if job.state == state and job.params is None]
        assert store.jobs.in_states([state], singles=True) == singles
    ended = sorted(map(int, command("ZRANGE", keys.ENDED, 0, -1)))
    assert ended == [job.id for job in jobs if job.ended]
    assert store.jobs.requeued() == [j.id for j in jobs if j.state == "queued" and j.attempts]
    assert store.internal_errors.recent() == []
    _check_groups(store, jobs)
    _check_waiting(command, jobs, rows)
    _check_bookings(store, jobs)
    _check_deadlines(command, jobs, rows)
    users = Counter(row[f] for row in rows.values() for f in BLOB_FIELDS if f in row)
    assert {digest: int(n) for digest, n in command("HGETALL", keys.BLOB_USERS).items()} == users
    assert set(command("KEYS", keys.BLOB + "*")) == {keys.BLOB + digest for digest in users}


def _check_waiting(command, jobs, rows):
    ready, timers = defaultdict(list), set()
    for job in jobs:
        if job.state == "queued" and not (job.held or job.gate) and job.begin_at:
            timers.add(f"begin:{job.id}")
        elif job.is_ready:
            parts = ("priority", "shape", "grown_mb", "least_mb", "deadline", "avoid")
            name = ":".join(rows[job.id].get(part, "") for part in parts)
            name += f"@{job.unreachable_on}" if job.unreachable_on else ""
            ready[f"{name} {rows[job.id].get('ran_ms', '')}".strip()].append(str(job.id))
    found = {
        key.removeprefix(keys.READY): command("ZRANGE", key, 0, -1)
        for key in command("KEYS", keys.READY + "*")
    }
    assert found == ready
    assert set(command("SMEMBERS", keys.READY_SETS)) == set(ready)
    assert {t for t in command("ZRANGE", keys.TIMERS, 0, -1) if t.startswith("begin:")} == timers


def _check_bookings(store, jobs):
    booked, assigned = defaultdict(Counter), defaultdict(dict)
    for job in jobs:
        for attempt in job.attempts:
            current = attempt is job.attempts[-1] and job.state in ACTIVE_STATES
            assert (attempt.finished_at is None) == current
            live = [member for member in attempt.members if member.phase != "ended"]
            assert live or not current
            for member in live:
                assert current or member.abandoned
                booked[member.host] += Counter(amounts(member))
                booked[member.host] += Counter({f"port:{member.port}": bool(member.port)})
                assigned[member.host][member.token] = job.id
    for host in store.hosts.all():
        assert host.booked == booked[host.name]
        for what, capacity in host.inventory.capacity().items():
            assert host.booked.get(what, 0) <= capacity
        listed = store.connection.command("HGETALL", keys.MEMBERS + host.name)
        assert {t: json.loads(text)["job"] for t, text in listed.items()} == assigned[host.name]
        for running in host.running:
            job = next(job for job in jobs if job.id == running.job)
            [member] = [m for a in job.attempts for m in a.members if m.token == running.token]
            assert running.stopping == bool(member.stop)
            assert running.priority == job.priority or member.abandoned


def _check_deadlines(command, jobs, rows):
    dated, timers = defaultdict(set), set()
    for job in (job for job in jobs if job.deadline):
        met = job.state == "complete" and job.finished_at <= job.deadline
        dated["met" if met else "missed" if job.ended else "live"].add(str(job.id))
        if not job.ended and "cancel" not in rows[job.id]:
            timers.add(f"deadline:{job.id}")
    for verdict in ("live", "met", "missed"):
        assert set(command("SMEMBERS", keys.DATED + verdict)) == dated[verdict]
    assert {t for t in command("ZRANGE", keys.TIMERS, 0, -1) if t.startswith("dead")} == timers


def _check_groups(store, jobs):
    command, sweeps, waiting = store.connection.command, defaultdict(Counter), defaultdict(list)
    for job in jobs:
        group = job.group_key
        if job.params is not None:
            sweeps[group][job.state] += 1
        if job.gate or job.throttled:
            assert job.state == "queued"
            waiting[keys.GATED + job.gate if job.gate else keys.THROTTLED + group].append(
                str(job.id)
            )
        if job.max_running:
            slots = command("SMEMBERS", keys.SLOTS + group)
            assert not job.throttled or len(slots) >= store.jobs.group_cap(job)
            assert not (job.ended and str(job.id) in slots)
    assert {s.first.group_key: s.counts for s in store.jobs.sweeps()} == sweeps
    names = command("KEYS", keys.GATED + "*") + command("KEYS", keys.THROTTLED + "*")
    assert {name: command("ZRANGE", name, 0, -1) for name in names} == waiting
