"""Puts the planner's reasons into words."""

import math
from collections.abc import Iterable

from vramq.broker.model.constants import QUICK_PRIORITY
from vramq.broker.model.jobs import local_moment
from vramq.broker.text import count, id_ranges
from vramq.broker.units import GIB, format_duration, format_size
from vramq.scheduler import reasons
from vramq.scheduler.reasons import Reason

NO_HOSTS = "No host has joined. Start one with `vramq up` or `vramq worker`."
_JOBS_NAMED = 5


def sentences(found: Iterable[Reason]) -> list[str]:
    return [sentence(reason) for reason in found]


def sentence(reason: Reason) -> str:
    match reason:
        case reasons.PlanningFailed(error=error):
            return f"vramq cannot plan for it, which is a bug ({error}). Other jobs go on."
        case reasons.NoHosts():
            return NO_HOSTS
        case reasons.NeverFits(refusal=refusal):
            return f"{refusal}."
        case reasons.Unreachable(hosts=hosts):
            return (
                f"Its folder, account or data cannot be reached on {', '.join(hosts)}. "
                "It is tried again for five minutes."
            )
        case reasons.Unmeasured():
            return "No job of its kind has been measured, so it gets a card to itself."
        case reasons.Behind():
            return _behind(reason)
        case reasons.BehindLikeJob(job=job):
            return f"Behind job {job}, which needs the same."
        case reasons.NextToStart():
            return "It has room, and is next to start."
        case reasons.RoomTaken():
            return "Jobs ahead take the room."
        case reasons.MovedUpForDeadline():
            return "It has moved up for its deadline."
        case reasons.MissesDeadline(late_s=late_s):
            late = format_duration(round(late_s))
            return f"It is expected to miss its deadline, by {late} or more."
        case reasons.DeadlineComesFirst():
            return "It is expected to miss its deadline while it waits, and so never to start."
        case reasons.OverCap(owner=owner, excess=excess):
            return f"It waits on a cap: {owner} would hold {excess}."
        case reasons.CapReserved(owner=owner, job=job):
            return f"It waits on a cap: the room left to {owner} is reserved for job {job}."
        case reasons.InQuickLane():
            return f"It is short enough for the quick lane, and ranks as priority {QUICK_PRIORITY}."
        case reasons.LimitsOverrun(owner=owner, times=times):
            return (
                f"Jobs of {owner} have outlasted their limits, so it ranks as {times:.1f}x as long."
            )
        case reasons.RanBefore(ran_s=ran_s, left_s=left_s):
            ran, left = format_duration(round(ran_s)), format_duration(round(left_s))
            return f"It has run for {ran} in earlier turns, and ranks as if it needed {left} more."
        case reasons.PreemptsLater(jobs=jobs):
            return f"It is much shorter than {_jobs(jobs)}, which will yield to it in a while."
        case reasons.Preempts(jobs=jobs):
            return f"It displaces {_jobs(jobs)}."
        case reasons.RoomReserved(hosts=hosts):
            return f"Room on {', '.join(hosts)} is being kept for it."
        case reasons.TooLittleRoomForShards():
            return "The cards have too little room together."
        case reasons.HasRoom(host=host):
            return f"{host} has room."
        case reasons.ReservedForOther(host=host, job=job, left_s=left_s):
            text = f"{host} has room, but is keeping some for job {job}."
            if 1 < left_s < math.inf:
                text += f" A --time under {format_duration(left_s)} would let it in."
            return text
        case reasons.ReservedForOwner(host=host, gpus=gpus, reservation=kept):
            begin, until = (
                f"{local_moment(at):%Y-%m-%d %H:%M}" for at in (kept.begin_at, kept.until_at)
            )
            return (
                f"{host}:{','.join(map(str, gpus))} is reserved for {kept.owner} from {begin} "
                f"until {until} (reservation {kept.id}). Other people's jobs start there only if "
                "their --time ends before it begins."
            )
        case reasons.HostNotActive(host=host, status=status, cause=cause):
            return f"{host} is {status}: {cause}." if cause else f"{host} is {status}."
        case reasons.HostDrained(host=host, cause=cause):
            return f"{host} is {cause}."
        case reasons.RamFull(host=host, percent=percent):
            return f"{host} has {percent:.0f}% of its RAM in use."
        case reasons.JobCapReached(host=host, max_jobs=max_jobs):
            return f"{host} runs {count(max_jobs, 'job')}, which is its cap."
        case reasons.HostNotShared(host=host, jobs=jobs, is_theirs=is_theirs):
            others = f"job {id_ranges(jobs)}" if jobs else "another job"
            if is_theirs:
                return f"{host} is taken whole by {others}, which has --exclusive."
            return f"It needs all of {host}, which is in use by {others}."
        case reasons.PortBooked(host=host, port=port, job=holder):
            return f"Port {port} on {host} is booked by {f'job {holder}' if holder else 'a job'}."
        case reasons.TooFewCores(host=host, free=free, needed=needed):
            return f"{host} has {free:g} cores free, and the job needs {needed:g}."
        case reasons.TooLittleRam(host=host, free_mb=free_mb, needed_mb=needed_mb):
            sizes = format_size(free_mb), format_size(needed_mb)
            return f"{host} has {sizes[0]} of RAM free, and the job needs {sizes[1]}."
        case reasons.TooFewCards(host=host, free=free, needed=needed):
            return f"{host} has room on {count(free, 'card')}, and it needs {needed} of one model."
        case reasons.CardOutOfService(host=host, index=index, cause=cause):
            return f"{host} gpu{index} takes no jobs: {cause}."
        case reasons.CardAvoided(host=host, index=index, has_sibling=True):
            return f"{host} gpu{index} already has a warm process of its function."
        case reasons.CardAvoided(host=host, index=index):
            return f"{host} gpu{index} is avoided for a while, since the job failed there."
        case reasons.CardFull():
            return _card_full(reason)
        case reasons.Unshared():
            return _unshared(reason)
    raise NotImplementedError(f"There is no sentence for {reason!r}.")


def _behind(reason: reasons.Behind) -> str:
    groups = {
        "of higher priority": reason.more_urgent,
        "ahead by size, age, deadline or fair share": reason.ranked_higher,
        "just like it": reason.alike,
    }
    parts = (f"{number:,} {which}" for which, number in groups.items() if number)
    about = "about " if reason.is_rough else ""
    return f"It comes after {about}{count(sum(groups.values()), 'job')}: {'; '.join(parts)}."


def _card_full(card: reasons.CardFull) -> str:
    uses = []
    if card.booked_mb:
        uses.append(f"{card.booked_mb / GIB:.1f} booked by {_jobs(card.jobs)}")
    if card.ram_mb > 0:
        uses.append(f"{card.ram_mb / GIB:.1f} booked as RAM")
    if card.excess_mb:
        uses.append(f"{card.excess_mb / GIB:.1f} used beyond that")
    if card.outside_mb:
        who = "; ".join(outsider.describe() for outsider in card.outsiders)
        outside = f"{card.outside_mb / GIB:.1f} used outside the queue"
        uses.append(f"{outside} ({who})" if who else outside)
    alone = ", and takes one job at a time" if card.exclusive else ""
    free = f"{card.free_mb / GIB:.1f} GiB"
    return f"{card.host} gpu{card.index} has {free}{alone}: {', '.join(uses)}."


def _unshared(card: reasons.Unshared) -> str:
    jobs = _jobs(card.jobs)
    own = "may add 100%" if card.own_percent is None else f"would add {card.own_percent}%"
    load = f"its load is {card.load_percent}%, and this job {own}"
    why = {
        "reserved": "it is being kept for a job that comes first",
        "watched": f"vramq first watches how busy {jobs} will keep it",
        "urgent": f"{load}, which would slow {jobs} of priority 5",
        "late": f"{load}, so {jobs} might not end in time",
        "late_itself": f"{load}, so this job might not end in time",
        "slower": f"sharing it with {jobs} would not pay: {load}",
    }
    return f"{card.host} gpu{card.index} has the VRAM, but {why[card.objection]}."


def _jobs(ids: list[int]) -> str:
    named = ", ".join(map(str, sorted(ids)[:_JOBS_NAMED]))
    if len(ids) > _JOBS_NAMED:
        named += ", …"
    return f"jobs {named}" if len(ids) > 1 else f"job {named}"
