"""Finds the newest jobs that pass a filter, a page at a time, and reads no more than it must."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from vramq.broker.errors import InputError
from vramq.broker.states import FINAL_STATES, LIVE_STATES
from vramq.broker.store import Store
from vramq.service import privacy
from vramq.service.models import JobSearch, Principal, SearchPage
from vramq.service.queries import name_matcher, past_ms

PAGE_SIZE = 100


def search(store: Store, principal: Principal, wanted: JobSearch) -> SearchPage:
    now = store.connection.now()
    since = 0 if wanted.since is None else past_ms(wanted.since, now)
    until = None if wanted.until is None else past_ms(wanted.until, now)
    if until is not None and until <= since:
        raise InputError("until must be later than since. An age like 7d counts back from now.")
    ids = _in_states(store, wanted, since)
    owner = wanted.owner
    if wanted.group is not None and (owner or principal.is_restricted):
        privacy.check_may_use_groups(principal, owner or principal.name)
        in_group = store.jobs.in_group(owner or principal.name, wanted.group)
        ids, wanted = (
            sorted(set(ids).intersection(in_group)),
            wanted._replace(owner=None, group=None),
        )
    is_indexed = not (wanted.owner or wanted.group or wanted.name) and until is None
    older = ids if wanted.before is None else ids[: bisect.bisect_left(ids, wanted.before)]
    passing = reversed(older) if is_indexed else _passing(store, principal, wanted, older, until)
    found = list(itertools.islice(passing, PAGE_SIZE + 1))
    jobs = [job for job in store.jobs.find(found[:PAGE_SIZE]) if job.state in wanted.states]
    before = found[PAGE_SIZE - 1] if len(found) > PAGE_SIZE else None
    return SearchPage(now, jobs, before, len(ids) if is_indexed else None)


def _in_states(store: Store, wanted: JobSearch, since: int) -> list[int]:
    live = [state for state in wanted.states if state in LIVE_STATES]
    final = [state for state in wanted.states if state in FINAL_STATES]
    return sorted({*store.jobs.in_states(live), *store.jobs.ended_since(since, final)})


def _passing(
    store: Store, principal: Principal, wanted: JobSearch, ids: Sequence[int], until: int | None
) -> Iterator[int]:
    is_named = name_matcher(wanted.name or "*")
    rows = store.reports.fields(ids[::-1], "owner", "group", "name", "submitted_at")
    for id, owner, group, name, submitted_at in rows:
        if wanted.owner not in (None, owner) or wanted.group not in (None, group):
            continue
        if until is not None and not (str(submitted_at).isdecimal() and int(submitted_at) <= until):
            continue
        if not wanted.name or (principal.may_use(owner) and is_named(name or "", group or "")):
            yield id
