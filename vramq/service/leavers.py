"""Removes all that the queue keeps of a person, apart from their usage."""

from typing import NamedTuple

from vramq.broker.config.validation import label
from vramq.broker.model.states import LIVE_STATES, STATES
from vramq.broker.store import Store
from vramq.service import changes, cluster
from vramq.service.models import Principal


class Belongings(NamedTuple):
    """The ids of what the queue keeps under a name."""

    live_jobs: list[int]
    ended_jobs: list[int]
    tokens: list[str]
    reservations: list[int]


def belongings(store: Store, user: str) -> Belongings:
    store.submissions.admit_all_of(label(user))
    rows = store.reports.fields(store.jobs.in_states(STATES), "owner", "state")
    is_live = {id: state in LIVE_STATES for id, owner, state in rows if owner == user}
    reserved = (each.reservation for each in cluster.current_reservations(store))
    return Belongings(
        live_jobs=[id for id in is_live if is_live[id]],
        ended_jobs=[id for id in is_live if not is_live[id]],
        tokens=[token.id for token in store.tokens.all() if token.user == user],
        reservations=[each.id for each in reserved if each.owner == user],
    )


def remove(store: Store, principal: Principal, user: str) -> Belongings:
    """Returns what is left, which is the jobs that have yet to stop."""
    found = belongings(store, user)
    for token in found.tokens:
        store.tokens.revoke(token)
    for reservation in found.reservations:
        cluster.unreserve(store, principal, reservation)
    live = changes.in_order_of_stopping(store.jobs.find(found.live_jobs))
    store.control.cancel(live, by=principal.name, binds=True)
    store.control.remove(found.ended_jobs + found.live_jobs)
    changes.await_removal_of_files(store)
    left = belongings(store, user)
    if not any(left):
        store.jobs.forget_owner(user)
        store.audit.record(principal.name, f"removed the user {user}")
    return left
