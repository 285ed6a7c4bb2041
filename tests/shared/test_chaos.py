"""Two users' jobs under random kills of the daemons, the API server among them."""

import http.client
import json
import random
from collections import Counter

import pytest

from tests.support import invariants
from tests.support.machine import HOME
from tests.support.processes import kill, until
from vramq.broker.host.home import Home

pytestmark = [pytest.mark.shared, pytest.mark.release]

ROLES = ["up", "redis", "scheduler", "agent", "api"]
JOB = "echo $VRAMQ_JOB_ID >> ledger; sleep $1; echo $VRAMQ_JOB_ID $(id -un); exit $2"


def answer(person, operation, **arguments):
    """Repeats a request until the queue is back."""

    def attempt():
        try:
            status, text = person.request("POST", operation, json.dumps(arguments), **key)
        except (OSError, ValueError, http.client.HTTPException):
            return None
        assert status in (200, 503), text
        return json.loads(text) if status == 200 else None

    key = {"Idempotency-Key": str(random.random())}
    return until(attempt, timeout=120)


def test_chaos(lab, request):
    total, kills, seed = map(int, request.config.getoption("chaos").split(","))
    rng = random.Random(seed)
    home = Home(lab.path(HOME))
    expected, victims = {}, Counter()

    def ended():
        counts = answer(lab.ada, "/v1/operations/status")["counts"]
        return counts["complete"] + counts["failed"]

    for round in range(1, kills + 1):
        person = rng.choice([lab.ada, lab.bob])
        codes = [rng.choice([0, 0, 1, 42]) for _ in range(round * total // kills - len(expected))]
        jobs = [
            {
                "command": ["sh", "-c", JOB, "sh", rng.choice([0, 0, 0.05, 0.3, 1]), code],
                "vram": f"{rng.choice([2, 4, 8, 12, 20])}G",
            }
            for code in codes
        ]
        ids = answer(person, "/v1/jobs", jobs=jobs)["ids"]
        expected |= {id: (person, code) for id, code in zip(ids, codes, strict=True)}
        threshold = len(expected) - rng.randint(2, len(ids))
        until(lambda threshold=threshold: ended() >= threshold, timeout=120)
        victim = rng.choice([*ROLES, "all"])
        roles = ROLES if victim == "all" else [victim]
        kill(*[until(lambda role=role: home.daemon_pid(role)) for role in roles])
        if "up" in roles:
            lab.up()
        victims[victim] += 1

    until(lambda: ended() == total, timeout=120)
    for id, (person, code) in expected.items():
        job = answer(person, "/v1/operations/get", job_id=id)
        assert (job["exit_code"], len(job["attempts"])) == (code, 1)
        assert person.request("GET", f"/v1/jobs/{id}/logs") == (200, f"{id} {person.name}\n")
    started = [
        int(id) for who in (lab.ada, lab.bob) for id in who.file("ledger").read_text().split()
    ]
    assert sorted(started) == sorted(expected)
    until(lambda: not list(home.path.glob("hosts/*/*/s*/*")))
    with lab.store() as store:
        invariants.check(store)
    print(f"\n{total} jobs through {kills} kills: {dict(victims)}")
