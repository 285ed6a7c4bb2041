"""The size of a year's usage in Redis, and the time that its reports take."""

import random
from datetime import timedelta

from benchmarks.stack import running, seconds
from tests.support import builders
from vramq.broker.store import keys

OWNERS, HOSTS, HOSTS_A_DAY, DAYS = 50, 30, 3, 365
ROWS_PER_KEY = 128


def fill(store):
    """Writes totals as usage.lua does, for each owner on some hosts every day."""
    rng, connection = random.Random(0), store.connection
    names = [
        f"user{o}\tnode{h}\tNVIDIA A100-SXM4-80GB" for o in range(OWNERS) for h in range(HOSTS)
    ]
    connection.commands([("HSET", keys.USAGE_ROWS, name, row) for row, name in enumerate(names)])
    today = store.usage.calendar().day_of(connection.now())
    for day in range(today - DAYS, today):
        writes = []
        for owner in range(OWNERS):
            for host in rng.sample(range(HOSTS), HOSTS_A_DAY):
                row, card_s = owner * HOSTS + host, rng.uniform(1e3, 3e5)
                totals = (8, 7, 1, card_s, 80 * card_s, 0, 50 * card_s, 0.7 * card_s, 0.3 * card_s)
                suffix = f"{day}:{row // ROWS_PER_KEY}"
                writes.append(
                    ("HSET", keys.USAGE + suffix, row, " ".join(f"{t:.9g}" for t in totals))
                )
                writes.append(("ZADD", keys.USAGE_DAYS, day, suffix))
        connection.commands(writes)


if __name__ == "__main__":
    with running() as site:

        def used_mib():
            return site.store.connection.command("INFO", "memory")["used_memory"] / 2**20

        before = used_mib()
        fill(site.store)
        print(f"{OWNERS * HOSTS_A_DAY * DAYS:,} daily totals take {used_mib() - before:.1f} MiB")
        service = builders.service(site.store)
        for by in ("owner", "month"):
            taken_s = seconds(lambda by=by: service.usage(timedelta(days=DAYS), None, by))
            print(f"A year by {by}: {taken_s:.2f} s")
        print(f"The command: {seconds(lambda: site.run('usage')):.2f} s")
