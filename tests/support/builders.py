"""Short ways to write hosts and jobs."""

import functools
import math
from itertools import zip_longest

from vramq.broker.config.options import Options
from vramq.broker.model.cluster_state import ClusterState, Head, ReadySet
from vramq.broker.model.hosts import Card, CardReading, Host, Inventory, Reading
from vramq.broker.model.placements import Running
from vramq.broker.model.policy import Policy
from vramq.broker.model.specs import Request, Shape
from vramq.service import Service, submission
from vramq.service.models import Principal
from vramq.submission.job_requests import RequestBuilder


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
    return Request.from_options(Options.parse(options))


def ready(*ids, priority=3, size=None, owner="ada", since=0, took=None, due=None, **options):
    """`took` is the run time of its kind, and `due` its deadline, in seconds."""
    shape = Shape(owner=owner, kind="train", request=request(**options))
    heads = [Head(id, since) for id in ids]
    found = ReadySet(f"{priority}:{ids[0]}", priority, shape, heads, size or len(ids))
    return found._replace(run_time_s=took, deadline=due)


def running(job, gib, *, priority=3, owner="ada", since=0, ends_by=math.inf, **fields):
    """`gib` is by card UUID."""
    sizes = {uuid: size * 1024 for uuid, size in gib.items()}
    amounts, vram_mb = {"jobs": 1} | sizes, sum(sizes.values())
    return Running(str(job), job, owner, priority, amounts, vram_mb, since, ends_by, **fields)


def busy_host(*jobs, name="a", cards=(24,)):
    return functools.reduce(Host.with_running, jobs, host(name, cards))


def cluster(hosts, sets, strategy="auto", policy=(), **fields):
    return ClusterState(hosts, sets, policy=Policy(strategy=strategy, **dict(policy)), **fields)


def service(store):
    return Service(store, Principal.current())


def as_jobs(requests):
    return submission.new_jobs(Principal.current(), requests)


def new_jobs(command, **options):
    return as_jobs(RequestBuilder().build(command, options))


def new_job(command=("true",), **options):
    return new_jobs(command, **options)[0]


def new_call(function, *args):
    return as_jobs([RequestBuilder().call(function, args, {}, Options())])[0]
