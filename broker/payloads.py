"""A payload holds the pickled function, arguments or result of an Executor's call.

To the daemons it is only bytes. A small one is kept in Redis, and a large one in a file on a host.
"""

from vramq.broker.specs import Model

LARGEST_INLINE = 16 << 10
LARGEST = 2 << 30
CHUNK_BYTES = 1 << 20


class Payload(Model):
    size: int
    data: str | None = None
    """The bytes of a small payload, in base64."""
    host: str | None = None
    """The host that keeps a large payload."""
    key: str = ""
    """What tells it from other large ones: a digest of its bytes, or a result's member token."""
