"""The errors that users meet. Each message is one line that names the cause and the fix."""

import contextlib
import difflib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

IN_DOUBT = " The submission may have been accepted: check `vramq ls`."


class Error(Exception):
    """The base of every vramq error."""

    exit_status = 1


class InputError(Error, ValueError):
    """An option, a setting or a job id was refused, and nothing was changed."""

    exit_status = 2


class UnknownJobError(InputError):
    """There is no such job, or it has expired."""


class AccessError(InputError):
    """The caller may not do that, and nothing was changed."""


class BrokerError(Error):
    """The Redis or the API server behind vramq cannot be reached, or refuses the request."""


class LoginError(BrokerError):
    """The API server does not know who the caller is."""


class JobError(Error):
    """A job whose result was asked for did not complete."""


class OutageError(BrokerError):
    """A broker failure that may pass by itself, so the call is worth repeating."""


class RefusalError(OutageError):
    """Redis is up, but has no disk space or memory for a write. The call had no effect."""


class OlderFormatError(RefusalError):
    """The store is in the format of an earlier release, and has not been migrated yet."""


class RateError(RefusalError):
    """The caller sends too many requests. This one had no effect."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns the fix for a misspelt name: the nearest known name, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Use one of: {', '.join(names)}."


@contextlib.contextmanager
def in_doubt() -> Iterator[None]:
    """Adds to an outage's message that the job may be queued, so that nobody submits it twice."""
    try:
        yield
    except OutageError as error:
        if isinstance(error, RefusalError):
            raise
        raise OutageError(f"{str(error).removesuffix(IN_DOUBT)}{IN_DOUBT}") from None


def since_boot_s() -> float:
    """Is like time.monotonic, but goes on while the machine sleeps, as time at the server does."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def patiently(action: Callable[[], T], seconds: float) -> T:
    """Repeats an action during an outage, for up to `seconds`. A refused write is not repeated."""
    give_up = since_boot_s() + seconds
    while True:
        try:
            return action()
        except OutageError as error:
            if isinstance(error, RefusalError) or since_boot_s() >= give_up:
                raise
            time.sleep(0.1)
