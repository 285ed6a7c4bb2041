"""The scenarios, each of which makes its cards, jobs and mishaps from a seed."""

import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vramq.broker.model.hosts import Inventory
from vramq.broker.model.specs import Request
from vramq.broker.units import GIB
from vramq.scheduler.simulator.workload import Task, host

TICK_S = 60


class Mishap(NamedTuple):
    """A change in a host's speed or presence, which applies from `tick` on."""

    tick: int
    host: str
    speed: float = 1
    online: bool = True


class Scenario(NamedTuple):
    cluster: list[Inventory]
    tasks: list[Task]
    max_ticks: int = 150
    mishaps: Sequence[Mishap] = ()
    liars: Sequence[str] = ()
    """Hosts that report progress as if they ran at full speed."""


def steady(rng: random.Random) -> Scenario:
    """Makes mixed jobs that ask for a little more than four cards can give."""
    tasks = _tasks(rng, 60, last_arrival=80, gib=[4, 8, 12, 16, 24], dated=0.2, slack=(3, 6))
    return Scenario(_cluster(a=[24, 24], b=[24, 24]), tasks)


def deadlines(rng: random.Random) -> Scenario:
    """Makes jobs of which most have a tight deadline."""
    tasks = _tasks(rng, 50, last_arrival=70, gib=[8, 12, 16, 24], dated=0.8, slack=(1.5, 3.5))
    return Scenario(_cluster(a=[24, 24], b=[24, 24]), tasks)


def fragmentation(rng: random.Random) -> Scenario:
    """Makes small jobs that leave no card for the large ones if they are placed carelessly."""
    tasks = _tasks(rng, 70, last_arrival=70, gib=[3, 4, 6, 6, 10, 22, 38], dated=0.3, slack=(3, 5))
    return Scenario(_cluster(a=[40, 24], b=[16, 16]), tasks)


def unreliable(rng: random.Random) -> Scenario:
    """Makes four hosts, of which one fails, one is slow, and one is slow but hides it."""
    failing, slow, liar, _ = rng.sample("abcd", 4)
    mishaps = [Mishap(rng.randint(0, 20), slow, 0.5), Mishap(0, liar, 0.35)]
    for first in (rng.randint(10, 25), rng.randint(50, 65)):
        # The host hangs for three ticks before it is seen to be offline.
        mishaps += [Mishap(first, failing, 1e-6), Mishap(first + 3, failing, online=False)]
        mishaps.append(Mishap(first + rng.randint(10, 18), failing))
    tasks = _tasks(rng, 40, last_arrival=80, gib=[8, 12, 16, 24], dated=0.4, slack=(3, 6))
    cluster = _cluster(a=[24], b=[24], c=[24], d=[24])
    return Scenario(cluster, tasks, mishaps=mishaps, liars=[liar])


SCENARIOS: dict[str, Callable[[random.Random], Scenario]] = {
    make.__name__: make for make in (steady, deadlines, fragmentation, unreliable)
}


def _cluster(**cards_gib: list[int]) -> list[Inventory]:
    return [host(name, [size * GIB for size in sizes]) for name, sizes in cards_gib.items()]


def _tasks(
    rng: random.Random,
    number: int,
    *,
    last_arrival: int,
    gib: list[int],
    dated: float,
    slack: tuple[float, float],
) -> list[Task]:
    """Makes jobs, of which the share `dated` must end within `slack` times their run time."""
    arrivals = [0, 0, 0, *sorted(rng.randint(0, last_arrival) for _ in range(number - 3))]
    tasks = []
    for position, arrival in enumerate(arrivals, 1):
        ticks = rng.choice([2, 3, 4, 6, 8, 12, 24])
        estimate = round(ticks * rng.uniform(1, 1.5))
        deadline = arrival + round(ticks * rng.uniform(*slack))
        task = Task(
            name=str(position),
            submit_s=arrival * TICK_S,
            duration_s=ticks * TICK_S,
            request=Request(vram_mb=rng.choice(gib) * GIB, time_s=estimate * TICK_S),
            priority=rng.choices([1, 2, 3, 4, 5], [1, 2, 6, 2, 1])[0],
            deadline_s=deadline * TICK_S if rng.random() < dated else None,
            kind=str(position),
        )
        tasks.append(task)
    return tasks
