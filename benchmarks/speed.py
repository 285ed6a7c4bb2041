"""vramq, syncing every write, against plain Celery. Each figure is the median of pairs in turn."""

import os
import subprocess
import sys
import time
from functools import partial
from statistics import median

import psutil

from benchmarks import hyperqueue_peer, plain_celery, stack
from benchmarks.no_op import no_op
from benchmarks.stack import CLOCK, row, seconds
from tests.support.processes import until
from vramq.commands.doctor import check_state

PAIRS, JOBS, BATCH = 9, 1000, 10_000


def compare(measure, unit, target, ours, theirs):
    pairs = [(ours(), theirs()) for _ in range(PAIRS)]
    mine, plain = (median(column) for column in zip(*pairs, strict=True))
    ratio = median(first / second for first, second in pairs)
    row(measure, f"{mine:,.1f} against {plain:,.1f} {unit}: {ratio:.2f}x", target)


def run_all(site, command, number):
    infos = site.client.wait(site.client.submit_many([{"command": command}] * number))
    assert {info.state for info in infos} == {"complete"}


def idle(site, plain):
    """Once the supervisors of the last jobs have left, which takes a minute."""
    daemons = len(site.json("status")["processes"])
    until(lambda: time.sleep(5) or len(stack.processes(site)) == daemons, timeout=120)
    ours = stack.processes(site)
    theirs = [psutil.Process(pid) for pid in plain.pids()]
    compare(
        "Idle memory", "MiB", "under 1x", *(lambda p=p: stack.pss_mb(p) for p in (ours, theirs))
    )
    before = sum(sum(each.cpu_times()[:2]) for each in ours)
    time.sleep(20)
    share = (sum(sum(each.cpu_times()[:2]) for each in ours) - before) / 20
    row("Idle CPU", f"{share:.1%} of a core", "none")


def one_by_one(site, command, number):
    infos = site.client.wait([site.client.submit(command) for _ in range(number)])
    assert {info.state for info in infos} == {"complete"}


def throughput(site, plain):
    with hyperqueue_peer.running() as hyperqueue:
        for measure, target, run in (
            ("1,000 `true` jobs, one by one", "none", partial(one_by_one, site)),
            ("  Through submit_many", "none", partial(run_all, site)),
            ("  With HyperQueue in place of vramq", "none", hyperqueue.run),
        ):
            compare(
                measure,
                "a second",
                target,
                lambda run=run: JOBS / seconds(lambda: run(["true"], JOBS)),
                lambda: JOBS / seconds(lambda: plain.run(["true"], JOBS)),
            )


def cpu(site, plain):
    """Where the CPU time of a `true` job goes. A job counts for the process that started it."""
    ours = {"client": [psutil.Process()], "supervisors": []}
    for each in site.json("status")["processes"]:
        process = psutil.Process(each["pid"])
        ours.setdefault(each["role"], []).append(process)
        ours["supervisors"] += process.children() if each["role"] == "worker" else []
    redis, *workers = map(psutil.Process, plain.pids())
    theirs = {"client": ours["client"], "redis": [redis], "worker": workers}
    for name, roles, run in (
        ("vramq", ours, partial(run_all, site)),
        ("Celery", theirs, plain.run),
    ):

        def used(roles=roles):
            return {role: sum(sum(p.cpu_times()[:4]) for p in some) for role, some in roles.items()}

        before = used()
        run(["true"], 3 * JOBS)
        spent = {role: (after - before[role]) / 3 for role, after in used().items()}
        parts = ", ".join(f"{role} {ms:.2f}" for role, ms in spent.items() if ms > 0.02)
        row(f"CPU for a job under {name}, in ms", parts, "none")


def connections(site, plain):
    """Counts them while 32 jobs share the cards, and leaves out the benchmark's own two."""
    jobs = site.client.submit_many([{"command": ["sleep", "0.2"], "vram": "6G"}] * 500)
    most = 0
    while site.store.jobs.counts()["queued"]:
        most = max(most, site.store.connection.command("INFO")["connected_clients"] - 2)
        time.sleep(0.05)
    site.client.wait(jobs)
    row("Redis connections of a busy host", f"{most}, with its scheduler and API", "none")


def latency(site, plain):
    compare(
        "Submit to start",
        "ms",
        "none",
        lambda: stack.start_delay_ms(lambda: stack.clock_on(site)),
        lambda: stack.start_delay_ms(lambda: plain.run(CLOCK, 1)[0]),
    )


def occupancy(site, plain):
    ideal_s = 200 * 0.5 / plain_celery.WORKERS
    busy = median(
        ideal_s / seconds(lambda: run_all(site, ["sleep", "0.5"], 200)) for _ in range(PAIRS)
    )
    row("200 jobs of 0.5 s", f"slots {busy:.1%} busy", "at least 97%")


def warm(site, plain):
    def calls():
        assert list(site.client.map(no_op, range(JOBS), vram="1G", idle="20s")) == [*range(JOBS)]

    for _ in range(10):
        calls()
    compare(
        "Warm no-op calls",
        "a second",
        "at least 1.5x",
        lambda: JOBS / seconds(calls),
        lambda: JOBS / seconds(lambda: plain.run(None, JOBS)),
    )


def submitting(site, plain):
    site.run("drain", "lab")
    jobs = [{"command": ["true", number]} for number in range(BATCH)]
    unlike = [job | {"name": f"job {number}"} for number, job in enumerate(jobs)]
    for measure, target, batch in (
        ("submit_many of 10,000", "none", jobs),
        ("  Each with a name of its own", "none", unlike),
    ):
        compare(
            measure,
            "a second",
            target,
            lambda batch=batch: BATCH / seconds(lambda: site.client.submit_many(batch)),
            lambda: BATCH / seconds(lambda: plain.send(["true"], BATCH, queue="nobody")),
        )
    call = [*plain.celery, "call", "run", "--args", '[["true"]]', "--queue", "nobody"]
    for words in (["submit", "true"], ["ls"]):
        compare(
            f"One `{words[0]}` command",
            "ms",
            "at most 0.6x",
            lambda words=words: 1000 * seconds(lambda: site.run(*words)),
            lambda: 1000 * seconds(lambda: subprocess.check_output(call, env=plain.env)),
        )


if __name__ == "__main__":
    with stack.running("8x24G") as site, plain_celery.running() as plain:
        print(f"{os.cpu_count()} cores. The state folder is {check_state(site.home.path).detail}")
        run_all(site, ["true"], plain_celery.WORKERS)
        for measure in (idle, connections, throughput, cpu, latency, occupancy, warm, submitting):
            if measure.__name__ in sys.argv or not sys.argv[1:]:
                measure(site, plain)
