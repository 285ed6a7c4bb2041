"""Finds other users' agents on this machine that serve another queue, and so book the same cards.

State folders are private, so each agent binds an abstract socket, whose name every user can see.
"""

import os
import pwd
import re
import socket
from pathlib import Path

from vramq.broker.host.home import SHARED_HOME_LINK, Home

_NAME = re.compile(r"@vramq-agent-([0-9]{1,10})-([0-9a-f]+)-[0-9a-f]+$", re.MULTILINE)


def announce(store_uuid: str) -> socket.socket:
    """Returns a socket by which other users can find this agent for as long as it is open."""
    marker = socket.socket(socket.AF_UNIX)
    marker.bind(f"\0vramq-agent-{os.getuid()}-{store_uuid[:12]}-{os.urandom(4).hex()}")
    return marker


def warning(store_uuid: str) -> str | None:
    agents = _NAME.findall(Path("/proc/net/unix").read_text(errors="replace"))
    others = {int(uid) for uid, store in agents if not store_uuid.startswith(store)} - {os.getuid()}
    if not others:
        return None
    fix = "Share one queue through VRAMQ_URL, or give each its own cards with `vramq up --devices`."
    if Home(SHARED_HOME_LINK).is_shared:
        fix = (
            "To use this host's shared queue, the owner of a private one runs `vramq down` and "
            "moves its folder out of ~/.local/state/vramq."
        )
    return (
        f"The account {', '.join(sorted(map(_login, others)))} also runs vramq on this machine, "
        f"with another queue, so both queues may book the same cards. {fix}"
    )


def _login(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
