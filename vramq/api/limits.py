"""The limits on what one caller may ask of the API server, so that nobody can crowd out others."""

import asyncio
import time

from vramq.broker.errors import RateError

LARGEST_REQUEST = 4 << 20
LARGEST_SUBMISSION = 128 << 20
"""The limit for the operations that carry a whole submission, or a call's data."""
REQUESTS_PER_S = 200
WARM_REQUESTS_PER_S = 2000
BURST = 500
MOST_CONNECTIONS = 256

# A request counts once more for each part of this size.
_BYTES_PER_REQUEST = 256 << 10
# So many of a caller's requests are worked on at once. The others wait for their turn.
_TURNS = 2


class _Bucket:
    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._left = float(BURST)
        self._at = time.monotonic()

    def take(self, cost: float) -> None:
        now = time.monotonic()
        self._left = min(BURST, self._left + (now - self._at) * self._per_s)
        self._at = now
        if self._left < 1:
            raise RateError(
                f"You have sent more than {self._per_s:,} requests a second. Send fewer; one "
                "request can submit or wait for many jobs."
            )
        self._left -= cost


class Allowance:
    """What one caller has left. It is used only on the event loop."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_TURNS)
        self._requests = _Bucket(REQUESTS_PER_S)
        self._warm_requests = _Bucket(WARM_REQUESTS_PER_S)
        self._held_bytes = 0

    def admit(self, size: int, *, is_warm: bool) -> None:
        """Counts a request, or raises RateError. Call `release` when it has been answered."""
        (self._warm_requests if is_warm else self._requests).take(1 + size / _BYTES_PER_REQUEST)
        if self._held_bytes + size > LARGEST_SUBMISSION + LARGEST_REQUEST:
            raise RateError("Your other requests are large, and not done yet. Wait for them.")
        self._held_bytes += size

    def release(self, size: int) -> None:
        self._held_bytes -= size
