"""Finds the jobs and the cards that a user means, as by `3,5-8`, `last` or `HOST:0`."""

import itertools
import re
from collections.abc import Iterable, Sequence

from vramq.broker.errors import InputError, suggestion
from vramq.broker.model.hosts import Card, Host
from vramq.broker.model.jobs import JobRecord, Owner
from vramq.broker.model.specs import Dependencies
from vramq.broker.model.states import LIVE_STATES, STATES, State
from vramq.broker.store import Store
from vramq.broker.text import quoted
from vramq.broker.units import parse_moment
from vramq.service import privacy
from vramq.service.models import PastTime, Principal, Selection

_MOST_DEPENDENCIES = 100_000
_MOST_IDS = 5_000_000
_IDS = re.compile(r"(\s*([0-9]+(-[0-9]+)?|last)\s*(,|$))+")


def owner_named(store: Store, principal: Principal, name: str | None) -> Owner:
    """Returns the owner that a name means, which by default is the caller."""
    if name in (None, "", principal.name) and principal.is_verified:
        return Owner(principal.name, principal.uid)
    return store.jobs.latest_owner(name or principal.name)


def select(store: Store, principal: Principal, named: Selection) -> list[JobRecord]:
    owner = owner_named(store, principal, named.owner)
    if not (named.ids or named.is_all) and named.group is None:
        raise InputError("Say which jobs: 7, 3,5-8, last, or --group NAME.")
    found = ids(store, ",".join(named.ids), owner) if named.ids else []
    if named.group is not None:
        privacy.check_may_see_groups(principal, owner.name)
        found += group(store, named.group, owner)
    jobs = store.jobs.get_all(list(dict.fromkeys(found)))
    if named.is_all:
        if found:
            raise InputError("--all means every job of yours. Leave out the ids and --group.")
        store.submissions.admit_all_of(owner.name)
        live = store.jobs.find(store.jobs.in_states(LIVE_STATES))
        jobs = [job for job in live if job.owned_by == owner and not job.ended]
    return [job for job in jobs if job.state in named.states]


def select_cards(store: Store, where: str) -> tuple[Host, list[Card]]:
    """Accepts `HOST:0`, `HOST:0,1`, or `HOST`, which names no card."""
    name, colon, indices = where.partition(":")
    host = store.hosts.find(name)
    if host is None:
        names = [inventory.name for inventory, _ in store.hosts.inventories()]
        fix = suggestion(name, names) if names else "No host has joined yet."
        raise InputError(f"No host is named {quoted(name)}. {fix}")
    cards = {str(card.index): card for card in host.inventory.cards}
    wanted = {index.removeprefix("gpu") for index in indices.split(",")} if colon else set()
    if unknown := wanted.difference(cards):
        raise InputError(f"{name} has no GPU {quoted(min(unknown))}. `vramq gpus` lists the cards.")
    return host, [card for index, card in cards.items() if index in wanted]


def ids(store: Store, word: str, owner: Owner) -> list[int]:
    return _at_most(id for part in word.split(",") for id in _range(store, part.strip(), owner))


def _at_most(ids: Iterable[int]) -> list[int]:
    """Lists the ids, unless ranges that repeat each other would fill the memory."""
    found = list(itertools.islice(ids, _MOST_IDS + 1))
    if len(found) > _MOST_IDS:
        raise InputError(f"That names over {_MOST_IDS:,} jobs. Name fewer at a time.")
    return found


def in_group(store: Store, name: str, owner: Owner) -> list[int]:
    """Returns the ids of a group's jobs, with those that are committed and not yet created."""
    store.submissions.admit_all_of(owner.name)
    return store.jobs.in_group(owner, name)


def group(store: Store, name: str, owner: Owner) -> list[int]:
    members = in_group(store, name, owner)
    if not members:
        raise InputError(
            f"{quoted(owner.name)} has no group {quoted(name)}. Check the name, or give --owner."
        )
    return members


def dependencies(
    store: Store,
    owner: Owner,
    after: Sequence[str],
    after_any: Sequence[str],
    after_failure: Sequence[str],
    after_start: Sequence[str] = (),
) -> Dependencies:
    """Resolves ids and group names to job ids. A group means the jobs that it has now."""

    def resolve(words: Sequence[str]) -> list[int]:
        named = _at_most(id for word in words for id in _ids_or_group(store, word, owner))
        found = sorted(set(named))
        if len(found) > _MOST_DEPENDENCIES:
            raise InputError(
                f"A job takes at most {_MOST_DEPENDENCIES:,} dependencies. Name fewer."
            )
        for id, state in zip(found, store.jobs.states(found), strict=True):
            if state is None:
                raise store.jobs.unknown(id)
        return found

    needs = Dependencies(
        after=resolve(after), after_any=resolve(after_any), after_failure=resolve(after_failure)
    )
    if both := set(needs.after).intersection(needs.after_failure):
        raise InputError(f"Job {min(both)} cannot both complete and fail. Depend on it once.")
    # A gate waits for one thing of each job, and a job that has ended is past its start.
    ending = {*needs.after, *needs.after_any, *needs.after_failure}
    starting = [id for id in resolve(after_start) if id not in ending]
    return needs.model_copy(update={"after_start": starting})


def _ids_or_group(store: Store, word: str, owner: Owner) -> list[int]:
    if _IDS.fullmatch(word):
        return ids(store, word, owner)
    if "," in word and not in_group(store, word, owner):
        parts = (part.strip() for part in word.split(","))
        return _at_most(id for part in parts for id in _ids_or_group(store, part, owner))
    return group(store, word, owner)


def _range(store: Store, word: str, owner: Owner) -> range:
    if word == "last":
        store.submissions.admit_all_of(owner.name)
        last = store.jobs.last_of(owner)
        if last is None:
            raise InputError(
                f"{quoted(owner.name)} has no last job. Give an id from `vramq ls --all`."
            )
        return range(last, last + 1)
    match = re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15}))?", word.strip())
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise InputError(f"{quoted(word)} is not a job id. Write it like 7, 3,5-8 or last.")
    first, last = int(match[1]), int(match[2] or match[1])
    # The end is checked here, so that a range of billions is never expanded.
    if match[2] and last > store.jobs.last_id():
        store.submissions.admit_all_of(owner.name)
        if last > store.jobs.last_id():
            raise store.jobs.unknown(last)
    return range(first, last + 1)


def parse_states(given: str | Iterable[str] | None) -> list[State]:
    """Accepts one or more words like `failed,timed_out`. None of them means all states."""
    words = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = {name.strip() for word in words if word for name in str(word).lower().split(",")}
    unknown = min(names.difference(STATES), default=None)
    if unknown is not None:
        raise InputError(f"state: {quoted(unknown)} is unknown. {suggestion(unknown, STATES)}")
    return [state for state in STATES if state in names or not names]


def parse_past_time(name: str, given: object) -> PastTime | None:
    try:
        return None if given is None else parse_moment(given)
    except InputError:
        raise InputError(
            f"{name}: {quoted(given)} is not a time. "
            "Give an age like 7d, or a date like 2030-01-31."
        ) from None
