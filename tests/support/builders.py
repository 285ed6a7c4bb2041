"""Short ways to write hosts and jobs."""

from itertools import zip_longest

from broker.hosts import Card, CardReading, Host, Inventory, Reading
from broker.options import Options
from broker.ready import ReadySet
from broker.specs import Shape
from vramq.client.drafting import Drafter


def inventory(name="a", cards=(24,), **fields):
    """A card is its GiB, or a pair of model and GiB."""
    pairs = [card if isinstance(card, tuple) else (f"Card {card}", card) for card in cards]
    defaults = {"millicores": 16000, "mem_mb": 65536, "max_jobs": 64, "boot_id": f"boot-{name}"}
    return Inventory(
        name=name,
        hostname=name,
        cards=[
            Card(uuid=f"{name}{index}", index=index, model=model, capacity_mb=round(gib * 1024))
            for index, (model, gib) in enumerate(pairs)
        ],
        **defaults | fields,
    )


def host(name="a", cards=(24,), booked=(), outside=(), busy=(), status="active", ram=0, **fields):
    """`booked` and `outside` are GiB per card, and `busy` is percent."""
    readings = {
        f"{name}{index}": CardReading(outside_mb=round(gib * 1024), busy_percent=percent)
        for index, (gib, percent) in enumerate(zip_longest(outside, busy, fillvalue=0))
    }
    return Host(
        inventory=inventory(name, cards, **fields),
        status=status,
        reading=Reading(cards=readings, memory_percent=ram),
        booked={f"{name}{index}": round(gib * 1024) for index, gib in enumerate(booked)},
    )


def request(**options):
    return Options.parse(options).request()


def ready(*ids, priority=3, size=None, **options):
    shape = Shape(owner="ada", kind="train", request=request(**options))
    return ReadySet(f"{priority}:{ids[0]}", priority, shape, ids, size or len(ids))


def new_job(command=("true",), **options):
    return Drafter().command(command, Options.parse(options))
