"""Declares which methods of the service are operations of the API, and who may call each."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, cast

Access = Literal["anyone", "reader", "owner", "admin"]
"""Who may call an operation in shared mode.

`anyone` is any known user, who gets only the public part of other people's jobs. `owner` is the
owner of the job whose id is the first argument, or an admin. `reader` is also whoever may read that
job's log. Operations on a selection of jobs, or on tokens, are open to `anyone` and check each job
or token themselves.
"""
F = TypeVar("F", bound=Callable[..., Any])

NOTE = "note"
"""An operation that streams may take a function of this name, for remarks to the user."""


class Operation(NamedTuple):
    method: Callable[..., Any]
    access: Access
    is_large: bool
    """Whether its requests may hold a whole submission, or a call's arguments or result."""
    waits: bool
    """Whether it mostly waits, and so takes none of its caller's turns at the server."""
    is_warm: bool
    """Whether it belongs to warm calls, which have a higher rate."""
    once: bool
    """Whether a repeat could take effect again, or answer otherwise. No client then repeats it."""

    @property
    def name(self) -> str:
        return self.method.__name__

    @property
    def takes_note(self) -> bool:
        return NOTE in self.method.__annotations__

    def arguments(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns the arguments of a call by name."""
        named = inspect.signature(self.method).bind(None, *args, **kwargs).arguments
        return {name: value for name, value in named.items() if name != "self"}


OPERATIONS: dict[str, Operation] = {}


def operation(
    access: Access,
    *,
    is_large: bool = False,
    waits: bool = False,
    is_warm: bool = False,
    once: bool = False,
) -> Callable[[F], F]:
    """Registers a method, and routes each call of it through its service's `perform`."""

    def register(method: F) -> F:
        declared = Operation(method, access, is_large, waits, is_warm, once)
        OPERATIONS[method.__name__] = declared

        @functools.wraps(method)
        def perform(service: Any, *args: Any, **kwargs: Any) -> Any:
            return service.perform(declared, *args, **kwargs)

        return cast(F, perform)

    return register
