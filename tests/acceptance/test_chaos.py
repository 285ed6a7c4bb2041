"""Jobs with known exit codes, under random kills of the daemons. `make chaos` is the long run."""

import random
from collections import Counter

import pytest

from tests.support import invariants
from tests.support.processes import alive, kill, until
from vramq.broker.errors import BrokerError
from vramq.broker.model.states import FINAL_STATES

pytestmark = [pytest.mark.failures, pytest.mark.release]

CARD_MB = 24576
ROLES = ["up", "redis", "scheduler", "agent"]
# The order of lines in one appended file says who ran beside whom, with no clock.
JOB = """echo start $VRAMQ_JOB_ID $CUDA_VISIBLE_DEVICES $VRAMQ_VRAM_MB >> ledger
sleep $1
echo output $VRAMQ_JOB_ID
echo end $VRAMQ_JOB_ID $CUDA_VISIBLE_DEVICES $VRAMQ_VRAM_MB >> ledger
exit $2"""


def when_redis_answers(question):
    def attempt():
        try:
            return question()
        except BrokerError:
            return None

    return until(attempt, timeout=120)


def strike(site, rng):
    victim = rng.choice([*ROLES, "worker", "worker", "all"])
    if victim == "worker":
        queue = rng.choice(["gpu0@lab", "gpu1@lab", "cpu@lab"])
        pids = [when_redis_answers(lambda: alive(p := site.worker_pid(queue)) and p)]
    else:
        roles = ROLES if victim == "all" else [victim]
        pids = [until(lambda role=role: site.home.daemon_pid(role)) for role in roles]
    kill(*pids)
    if victim in ("up", "all"):
        site.up()
    return victim


def test_chaos(site, request):
    total, kills, seed = map(int, request.config.getoption("chaos").split(","))
    rng = random.Random(seed)
    site.up()
    expected, victims = {}, Counter()

    def ended():
        counts = site.store.jobs.counts()
        return sum(counts[state] for state in FINAL_STATES)

    for round in range(1, kills + 1):
        codes = [
            rng.choice([0, 0, 0, 1, 7, 42]) for _ in range(round * total // kills - len(expected))
        ]
        specs = [
            {
                "command": ["sh", "-c", JOB, "sh", rng.choice([0, 0, 0.05, 0.3, 1]), code],
                "vram": f"{rng.choice([2, 4, 8, 12, 20])}G",
                "priority": rng.randint(1, 5),
                "cwd": site.folder,
                "key": f"{round}-{position}",
            }
            for position, code in enumerate(codes)
        ]
        jobs = when_redis_answers(lambda specs=specs: site.client.submit_many(specs))
        expected |= dict(zip(jobs, codes, strict=True))
        # The kill falls among the starts and ends of this round's jobs.
        threshold = len(expected) - rng.randint(2, len(jobs))
        when_redis_answers(lambda threshold=threshold: ended() >= threshold)
        victims[strike(site, rng)] += 1

    infos = site.client.wait(expected, timeout=120)
    assert len(infos) == total
    assert [(info.exit_code, info.attempts) for info in infos] == [
        (c, 1) for c in expected.values()
    ]
    assert all(job.logs() == f"output {job.id}\n" for job in expected)

    starts, held = Counter(), Counter()
    for line in (site.folder / "ledger").read_text().splitlines():
        event, job_id, card, size = line.split()
        starts[int(job_id)] += event == "start"
        held[card] += int(size) if event == "start" else -int(size)
        assert held[card] <= CARD_MB
    assert starts == Counter(job.id for job in expected)
    assert [host.booked for host in site.store.hosts.all()] == [{}]
    until(lambda: not list(site.home.path.glob("hosts/*/*/s*/*")))
    invariants.check(site.store)
    print(f"\n{total} jobs through {kills} kills: {dict(victims)}")
