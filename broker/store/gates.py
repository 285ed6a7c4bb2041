"""Makes the gates at which jobs wait for their dependencies. includes/gates.lua says how."""

import json
import secrets

from broker.specs import Dependencies
from broker.store.connection import Connection

_BATCH = 1000


def build(connection: Connection, dependencies: Dependencies) -> str:
    """Returns its token. A gate that no job comes to goes when its dependencies have ended."""
    gate = secrets.token_hex(8)
    for strict, ids in enumerate([dependencies.after_any, dependencies.after]):
        for start in range(0, len(ids), _BATCH):
            connection.script("watch", gate, strict, json.dumps(ids[start : start + _BATCH]))
    return gate
