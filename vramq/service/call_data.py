"""Takes the payloads of an Executor's calls, and hands a job's result to its owner."""

import re

from vramq.broker.errors import AccessError, InputError, JobError, OutageError
from vramq.broker.model.jobs import JobRecord
from vramq.broker.model.specs import (
    LARGEST_INLINE_PAYLOAD,
    LARGEST_PACKING,
    LARGEST_PAYLOAD,
    PAYLOAD_CHUNK_BYTES,
    Payload,
)
from vramq.broker.store import Store
from vramq.broker.store.submissions import digest_of
from vramq.broker.text import quoted
from vramq.service.models import Principal, ResultPart, Upload

_BASE64 = re.compile("[A-Za-z0-9+/]*={0,2}")
_MOST_HOSTS_TRIED = 3


def stored(principal: Principal, text: str) -> str:
    """Returns a payload as the store keeps it. Its key is made the caller's own."""
    try:
        payload = Payload.loads(text[: 2 * LARGEST_INLINE_PAYLOAD])
    except ValueError:
        raise InputError("A call's payload cannot be read. Correct it.") from None
    _check(payload.size, payload.data or "", LARGEST_INLINE_PAYLOAD)
    # With that, nobody can write or read the file of another person's call.
    key = payload.host and digest_of(repr((principal.name, principal.uid, payload.key)))
    return payload.model_copy(update={"key": key or ""}).dumps()


def upload(store: Store, principal: Principal, payload: Payload, offset: int, data: str) -> Upload:
    """Writes to the payload's host. If that one does not answer, another host starts afresh."""
    _check(payload.size, data, PAYLOAD_CHUNK_BYTES)
    online = [(host.name, status) for host, status in store.hosts.inventories()]
    online.sort(key=lambda pair: (pair[0] != payload.host, pair[1] != "active", pair[0]))
    for host in [name for name, status in online if status != "offline"][:_MOST_HOSTS_TRIED]:
        text = stored(principal, Payload(size=payload.size, host=host, key=payload.key).dumps())
        size = store.relay.write_payload(
            host, digest_of(text), principal.name, payload.size, offset, data
        )
        if size is not None:
            return Upload(host, size)
    raise OutageError(
        "The job's data must be kept on a host, and none answers. See `vramq workers`."
    )


def result(
    store: Store, principal: Principal, job: JobRecord, offset: int, owner: str | None
) -> ResultPart:
    # Unpickling runs code, so an admin who read another's result would hand over their account.
    is_trusted = job.owner == owner and not principal.is_verified
    if not (is_trusted or principal.is_owner(job.owned_by)):
        fix = "" if principal.is_verified else " If you trust them, name its `owner`."
        raise AccessError(
            f"Job {job.id} belongs to {quoted(job.owner)}, and unpickling its result could run "
            f"their code as you.{fix}"
        )
    found = store.jobs.result(job.id) if job.is_pickled else None
    if found is None:
        return ResultPart(0, "")
    payload = Payload.model_validate(found)
    if payload.host is None:
        return ResultPart(payload.size, payload.data or "")
    # The job can write its own result, and must not name another job's file in it.
    if not payload.key.startswith(f"{job.id}-"):
        return ResultPart(0, "")
    if not 0 <= offset < payload.size:
        raise JobError(f"Job {job.id} has run again meanwhile. Ask for its result again.")
    return ResultPart(payload.size, store.relay.read_payload(payload.host, payload.key, offset))


def _check(size: int, data: str, most_bytes: int) -> None:
    is_base64 = len(data) <= most_bytes * 4 // 3 + 4 and not len(data) % 4
    if not (
        0 < size <= LARGEST_PAYLOAD + LARGEST_PACKING and is_base64 and _BASE64.fullmatch(data)
    ):
        raise InputError("A call's payload is too large, or is not base64. Correct it.")
