"""Keeps cards for a person over a period."""

from datetime import datetime, timedelta

from vramq.broker import accounts
from vramq.broker.errors import InputError
from vramq.broker.hosts import Host, OwnerReservation
from vramq.broker.jobs import moment
from vramq.broker.store import Store
from vramq.broker.text import quoted
from vramq.broker.validation import label
from vramq.service import selection
from vramq.service.models import Principal, Reserved

When = datetime | timedelta
"""A time, or a delay from now."""

# Lua keeps 14 digits of a time in milliseconds.
_FURTHEST_MS = 3650 * 86_400_000


def reserve(
    store: Store, principal: Principal, where: str, owner: str, until: When, begin: When | None
) -> Reserved:
    if principal.is_verified and not accounts.find(owner):
        raise InputError(f"This host has no account named {quoted(owner)}. Check --for.")
    host, cards = selection.select_cards(store, where)
    if not host.inventory.cards:
        raise InputError(f"{host.name} has no GPU to reserve. `vramq gpus` lists the cards.")
    now = store.connection.now()
    begin_at, until_at = max(now, as_ms(begin or timedelta(), now)), as_ms(until, now)
    if not begin_at < until_at <= now + _FURTHEST_MS:
        raise InputError("--until must come after --begin and after now, and within ten years.")
    wanted = OwnerReservation(
        owner=label(owner),
        cards=[card.uuid for card in cards or host.inventory.cards],
        begin_at=begin_at,
        until_at=until_at,
        made_by=principal.name,
    )
    id, is_made = store.hosts.reserve(host.name, wanted)
    if not is_made:
        raise InputError(
            f"Reservation {id} has some of those cards at that time. See `vramq reservations`."
        )
    period = " until ".join(f"{moment(at):%Y-%m-%d %H:%M} UTC" for at in (begin_at, until_at))
    store.audit.record(principal.name, f"made reservation {id}: {where} for {owner}, {period}")
    return _describe(host, wanted.model_copy(update={"id": id}), now)


def current(store: Store) -> list[Reserved]:
    now = store.connection.now()
    found = [
        _describe(host, reservation, now)
        for host in store.hosts.all()
        for reservation in host.reserved
        if reservation.until_at > now
    ]
    return sorted(found, key=lambda each: each.reservation.id)


def unreserve(store: Store, principal: Principal, id: int) -> None:
    found = next((each for each in current(store) if each.reservation.id == id), None)
    if found is None:
        raise InputError(f"There is no reservation {id}. `vramq reservations` lists them.")
    store.hosts.unreserve(found.host, id)
    store.audit.record(principal.name, f"ended reservation {id}, for {found.reservation.owner}")


def _describe(host: Host, reservation: OwnerReservation, now: int) -> Reserved:
    gpus = [card.index for card in host.inventory.cards if card.uuid in reservation.cards]
    in_the_way = {
        each.job
        for each in host.running
        if reservation.excludes(each.owner, now / 1000, each.ends_by)
        and not each.amounts.keys().isdisjoint(reservation.cards)
    }
    return Reserved(reservation, host.name, gpus, sorted(in_the_way))


def as_ms(when: When, now: int) -> int:
    if isinstance(when, datetime):
        return round(1000 * when.timestamp())
    return now + round(1000 * when.total_seconds())
