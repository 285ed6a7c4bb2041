"""Sends a payload to a host, a chunk at a time."""

import base64
import functools
import hashlib
from collections.abc import Callable

from vramq.broker.errors import patiently
from vramq.broker.model.specs import LARGEST_INLINE_PAYLOAD, PAYLOAD_CHUNK_BYTES, Payload
from vramq.service import Service

_PATIENCE_S = 10


def send(
    service: Service,
    read: Callable[[int, int], bytes | memoryview],
    size: int,
    host: str,
    on_progress: Callable[[int], object] = lambda _: None,
) -> str:
    """Returns the Payload of what `read(size, offset)` gives, as JSON.

    A large one is first uploaded, to that host if it is online. `on_progress` gets the offset.
    """
    if size <= LARGEST_INLINE_PAYLOAD:
        return Payload(size=size, data=base64.b64encode(read(size, 0)).decode()).dumps()
    digest = hashlib.sha256()
    for offset in range(0, size, PAYLOAD_CHUNK_BYTES):
        digest.update(read(PAYLOAD_CHUNK_BYTES, offset))
    payload = Payload(size=size, host=host, key=digest.hexdigest())
    # The first request has no data, since the host may have it all from an earlier job.
    offset, chunk = 0, ""
    while offset < size:
        upload = functools.partial(service.upload, payload, offset, chunk)
        host, offset = patiently(upload, _PATIENCE_S)
        on_progress(offset)
        payload = payload.model_copy(update={"host": host})
        chunk = base64.b64encode(read(PAYLOAD_CHUNK_BYTES, offset)).decode()
    return payload.dumps()
