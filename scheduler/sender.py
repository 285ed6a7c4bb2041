"""Delivers one message of --notify. It reads its order as JSON, and uses only the standard library.

It is a process of its own, so that no receiver can hold it past its time limit. It prints what went
wrong, if anything, and whether that may pass. It never prints an address, or what a receiver said.
"""

import email.utils
import http.client
import json
import signal
import smtplib
import socket
import ssl
import sys
import urllib.error
import urllib.request
from email.message import EmailMessage
from typing import Any
from urllib.parse import unquote, urlsplit

_PASSING_STATUSES = (408, 429)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead to a host that the admin has not allowed."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def main(order: dict[str, Any]) -> tuple[str | None, bool]:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(order["timeout_s"])
    try:
        if order["url"].startswith("mailto:"):
            _mail(order["url"].removeprefix("mailto:"), order)
        else:
            _post(order["url"], order["body"])
    except urllib.error.HTTPError as error:
        may_pass = error.code >= 500 or error.code in _PASSING_STATUSES
        return f"the receiver answered with status {error.code}", may_pass
    except smtplib.SMTPRecipientsRefused as error:
        [(code, _)] = error.recipients.values()
        return f"the mail server refused the address with code {code}", code < 500
    except smtplib.SMTPResponseException as error:
        return f"the mail server answered with code {error.smtp_code}", error.smtp_code < 500
    except (OSError, http.client.HTTPException, ValueError, OverflowError) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        problem = getattr(cause, "strerror", None) or type(cause).__name__
        return f"the receiver cannot be reached ({problem})", True
    return None, False


def _post(url: str, body: dict[str, Any]) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": "vramq"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    urllib.request.build_opener(_NoRedirects).open(request).close()


def _mail(recipient: str, order: dict[str, Any]) -> None:
    text, hostname = order["body"]["text"], socket.gethostname()
    mail = EmailMessage()
    mail["From"] = order["smtp_from"] or f"vramq@{hostname}"
    mail["To"] = recipient
    # The mail library would decode =?...?= in a job's name.
    mail["Subject"] = "vramq: " + text.partition("\n")[0][:150].replace("=?", "= ?")
    mail["Date"] = email.utils.formatdate()
    mail["Message-ID"] = email.utils.make_msgid(domain=hostname)
    mail.set_content(text, cte="quoted-printable")

    url, tls = urlsplit(order["smtp_url"]), ssl.create_default_context()
    address = url.hostname or "", url.port or 0
    if url.scheme == "smtps":
        server: smtplib.SMTP = smtplib.SMTP_SSL(*address, hostname, context=tls)
    else:
        server = smtplib.SMTP(*address, hostname)
    with server:
        if url.username:
            if url.scheme == "smtp":
                server.starttls(context=tls)
            server.login(unquote(url.username), unquote(url.password or ""))
        server.send_message(mail, to_addrs=[recipient])


if __name__ == "__main__":
    json.dump(main(json.load(sys.stdin)), sys.stdout)
