"""Finds and folds the jobs of an array by their indices, without reading their whole records."""

import bisect
import contextlib
import json
from collections.abc import Sequence

from vramq.broker.model.jobs import Owner
from vramq.broker.store import Store
from vramq.service.models import Principal

# For more indices than this, one look at each job is quicker than a search for each.
_MOST_SEARCHES = 20


def with_indices(store: Store, ids: Sequence[int], wanted: Sequence[int]) -> list[int]:
    """Returns those of a group's jobs that have one of the indices."""

    def index_of(id: int) -> int:
        [(_, params)] = store.reports.fields([id], "params")
        return _index(params)

    if len(wanted) <= _MOST_SEARCHES:
        # The indices of an array usually rise with the ids.
        positions = (bisect.bisect_left(ids, index, key=index_of) for index in wanted)
        found = [ids[position] for position in positions if position < len(ids)]
        if [*map(index_of, found)] == [*wanted]:
            return sorted(found)
    chosen = set(wanted)
    return [id for id, params in store.reports.fields(ids, "params") if _index(params) in chosen]


def fold(
    store: Store, principal: Principal, ids: Sequence[int]
) -> tuple[list[int], dict[int, dict[int, int]]]:
    """Returns the ids that are left, and what `Listing.folded` holds. Held jobs fold apart."""
    left, arrays = [], dict[object, dict[int, int]]()
    names = "state", "attempt", "first_id", "held", "params", "owner", "uid"
    for id, state, attempt, first_id, held, params, owner, uid in store.reports.fields(ids, *names):
        is_waiting = first_id and state == "queued" and attempt == "0"
        is_open = is_waiting and principal.may_use(Owner.from_stored(owner, uid))
        if is_open and (index := _index(params)) >= 0:
            arrays.setdefault((first_id, held), {})[id] = index
        else:
            left.append(id)
    # The last job tells most of why they wait, since the first ones may already have a slot.
    folded = {max(indices): indices for indices in arrays.values()}
    return sorted([*left, *folded]), folded


def _index(params: str | None) -> int:
    """Returns -1 for a job that has none."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return int(json.loads(params or "")["index"])
    return -1
