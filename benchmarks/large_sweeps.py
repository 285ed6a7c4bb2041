"""A sweep of a million jobs while another person's jobs start, and reports over 110,000 jobs."""

import os
import sys
import time
from statistics import median

from benchmarks import stack
from benchmarks.stack import row, seconds
from vramq.broker.store import keys

ENDED = 110_000


def sweep(size):
    with stack.running("2x24G") as site:
        site.client.submit(["sleep", "1h"], gpus=2, vram="20G")
        started, delays = time.perf_counter(), []
        words = ["--array", f"1-{size}", "--vram", "8G", "--", "echo", "{index}"]
        submitter = site.spawn("submit", *words)
        while not (ended := os.wait4(submitter.pid, os.WNOHANG))[0]:
            other = stack.start_delay_ms(lambda: stack.clock_on(site, vram="1G", owner="bob"), 1)
            delays.append(other)
            time.sleep(0.5)
        submitter.returncode = ended[1]
        assert site.store.jobs.counts()["queued"] == size, submitter.log.read_text()
        took, use = time.perf_counter() - started, ended[2]
        cpu_s, info = use.ru_utime + use.ru_stime, site.store.connection.command("INFO")
        row(
            f"A sweep of {size:,} jobs",
            f"{took:.0f} s, {cpu_s:.0f} s of CPU, {use.ru_maxrss >> 10} MiB",
            "bounded memory",
        )
        row("  Redis at its largest", f"{info['used_memory_peak'] >> 20:,} MiB", "none")
        waits = f"median {median(delays):.0f} ms, longest {max(delays):.0f} ms"
        row("  Another's job starts meanwhile after", waits, "they keep starting")


def reports():
    """One job really runs and reports. The others get copies of its attempt and its figures."""
    with stack.running("2x24G") as site:
        report = 'echo \'{"loss": 0.25, "accuracy": 0.9}\' >> $VRAMQ_REPORT'
        model = site.client.submit(["sh", "-c", report], vram="1G")
        model.wait()
        connection = site.store.connection
        fields = ["attempt", "attempt:1", "figures", "finished_at", "exit_code"]
        values = connection.command("HMGET", f"{keys.JOB}{model.id}", *fields)
        pairs = [word for pair in zip(fields, values, strict=True) for word in pair]
        jobs = site.client.submit(["echo", "{index}"], array=range(ENDED), group="big", hold=True)
        site.run("cancel", "--group", "big")
        for start in range(0, ENDED, 1000):
            some = jobs[start : start + 1000]
            connection.commands([("HSET", f"{keys.JOB}{job.id}", *pairs) for job in some])
        for words in (["usage"], ["results", "big"]):
            took = median(seconds(lambda words=words: site.run(*words)) for _ in range(3))
            row(f"`{words[0]}` over {ENDED:,} jobs", f"{took:.2f} s", "a fifth of release 0.2.0's")


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        sweep(size)
    reports()
