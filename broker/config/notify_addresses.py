"""Checks where --notify may send. No message here quotes the address, since it is a secret."""

import re
from urllib.parse import urlsplit

from vramq.broker.errors import InputError

_LONGEST = 2000
# These are strict, so that the host which is checked is surely the one that is reached.
_WEBHOOK = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?([/?][!-~]*)?", re.ASCII)
_MAIL = re.compile(r"mailto:\w[\w.+'-]*(@[\w.-]+)", re.ASCII)


def parse(value: object) -> str:
    url = str(value).strip()
    if len(url) > _LONGEST or not (_WEBHOOK.fullmatch(url) or _MAIL.fullmatch(url)):
        raise InputError(
            "give a webhook like https://HOST/PATH, with no login before the host, "
            "or one address like mailto:ada@example.org."
        )
    check_port(url)
    return url


def check_port(url: str) -> None:
    try:
        _ = urlsplit(url).port
    except ValueError:
        raise InputError("its address or port is out of range. A port is at most 65535.") from None


def host(url: str) -> str:
    """Returns a webhook's host and port. All mail goes to one server, and its host is ''."""
    webhook = _WEBHOOK.fullmatch(url)
    return (webhook[1] + (webhook[2] or "")).lower() if webhook else ""


def why_refused(url: str, allowed: str, *, is_shared: bool) -> str | None:
    """Checks the address against `notify_hosts`, whose entries are separated by commas."""
    if webhook := _WEBHOOK.fullmatch(url):
        usual_port = ":443" if url.startswith("https") else ":80"
        entry = webhook[1] if webhook[2] in (None, usual_port) else webhook[1] + webhook[2]
    else:
        entry = "@" + url.rpartition("@")[2]
    if entry.lower() in allowed.lower().split(",") or not (allowed or is_shared):
        return None
    return f"this queue sends no messages to {entry}. An admin can add that to notify_hosts."
