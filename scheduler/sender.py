"""Delivers one message of --notify. It reads its order as JSON, and uses only the standard library.

It is a process of its own, so that no receiver can hold it past its time limit. It prints its
Result, which never holds an address, or what a receiver said.
"""

import contextlib
import email.utils
import http.client
import json
import re
import signal
import smtplib
import socket
import ssl
import sys
import time
import urllib.error
import urllib.request
from email.message import EmailMessage, Message
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

_PASSING_STATUSES = (408, 429)
# A receiver that asks for more than a day has probably mistaken the unit.
_LONGEST_RETRY_AFTER_S = 86400
_QUIT_TIMEOUT_S = 1
_NETWORK_ERRORS = (OSError, http.client.HTTPException, ValueError, OverflowError)

_REFUSED_GREETING = "refused this host's name in the greeting"
_REFUSED_SENDER = "refused the sender, which smtp_from sets"
# Most mail servers put off every refusal until they are given the recipient. So only the reply's
# status code or its words tell what they refuse.
_REFUSALS = {
    r"\b(helo|ehlo)\b": _REFUSED_GREETING,
    r"\b[45]\.1\.[78]\b|\bsender\b": _REFUSED_SENDER,
    r"\bstarttls\b": "wants TLS, and did not start it",
    r"^530 |\bauthenticat": "wants a login in smtp_url",
    r"^\d+ [45]\.7\.|\brelay(ing)? (access|denied|not)": "does not take this mail from this host",
}


class Result(NamedTuple):
    error: str | None = None
    may_pass: bool = False
    retry_after_s: float = 0
    """How long the receiver has asked to be left alone."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect could lead to a host that the admin has not allowed."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def main(order: dict[str, Any]) -> Result:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(order["timeout_s"])
    if order["url"].startswith("mailto:"):
        return _mail(order["url"].removeprefix("mailto:"), order)
    return _post(order["url"], order["body"])


def _post(url: str, body: dict[str, Any]) -> Result:
    headers = {"Content-Type": "application/json", "User-Agent": "vramq"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request).close()
    except urllib.error.HTTPError as error:
        answer = f"the receiver{_route(request)} answered with status {error.code}"
        if error.code >= 500 or error.code in _PASSING_STATUSES:
            return Result(answer, True, _retry_after_s(error.headers))
        return Result(answer)
    except _NETWORK_ERRORS as error:
        return _unreachable(f"the receiver{_route(request)}", error)
    return Result()


def _route(request: urllib.request.Request) -> str:
    # urllib puts the proxy's host into a request that it sends through one.
    return "" if request.host == urlsplit(request.full_url).netloc else " or the proxy"


def _retry_after_s(headers: Message) -> float:
    """Reads Retry-After, which gives seconds or a date. Returns 0 if it gives neither."""
    text = str(headers.get("Retry-After", "")).strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        seconds = float(text)
    else:
        # The receiver's clock may differ from ours.
        now = _timestamp(str(headers.get("Date", ""))) or time.time()
        seconds = (_timestamp(text) or now) - now
    return min(max(seconds, 0), _LONGEST_RETRY_AFTER_S)


def _timestamp(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if parts := email.utils.parsedate_tz(date):
            return email.utils.mktime_tz(parts)
    return None


def _unreachable(who: str, error: Exception) -> Result:
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, ssl.SSLCertVerificationError):
        problem = "has a certificate that has expired, names another host, or is not trusted"
        return Result(f"{who} {problem} (SSL_CERT_FILE names a private authority)", True)
    problem = getattr(cause, "strerror", None) or type(cause).__name__
    return Result(f"{who} cannot be reached ({problem})", True)


def _mail(recipient: str, order: dict[str, Any]) -> Result:
    hostname = _full_hostname(order["smtp_from"] or "")
    text = order["body"]["text"]
    mail = EmailMessage()
    mail["From"] = order["smtp_from"] or f"vramq@{hostname}"
    mail["To"] = recipient
    # The mail library would decode =?...?= in a job's name.
    mail["Subject"] = "vramq: " + text.partition("\n")[0][:150].replace("=?", "= ?")
    mail["Date"] = email.utils.formatdate()
    mail["Message-ID"] = email.utils.make_msgid(domain=hostname)
    mail.set_content(text, cte="quoted-printable")
    try:
        return _relay(mail, recipient, order["smtp_url"], hostname)
    except smtplib.SMTPRecipientsRefused as error:
        [(code, reply)] = error.recipients.values()
        return _refusal(code, _cause(code, reply) or "refused the address")
    except smtplib.SMTPSenderRefused as error:
        cause = _cause(error.smtp_code, error.smtp_error)
        return _refusal(error.smtp_code, cause or _REFUSED_SENDER)
    except smtplib.SMTPHeloError as error:
        return _refusal(error.smtp_code, _REFUSED_GREETING)
    except smtplib.SMTPAuthenticationError as error:
        return _refusal(error.smtp_code, "refused the login in smtp_url")
    except smtplib.SMTPDataError as error:
        return _refusal(error.smtp_code, "refused the message")
    except smtplib.SMTPResponseException as error:
        return _refusal(error.smtp_code, "refused the connection")
    except _NETWORK_ERRORS as error:
        return _unreachable("the mail server", error)


def _full_hostname(sender: str) -> str:
    """Returns a name with a domain, since many mail servers refuse any other."""
    short = socket.gethostname()
    names = (socket.getfqdn(), short, email.utils.parseaddr(sender)[1].partition("@")[2])
    # Postfix completes a bare name in the same way.
    return next((name for name in names if "." in name), f"{short}.localdomain")


def _relay(mail: EmailMessage, recipient: str, smtp_url: str, hostname: str) -> Result:
    url, tls = urlsplit(smtp_url), ssl.create_default_context()
    address = url.hostname or "", url.port or 0
    if url.scheme == "smtps":
        server: smtplib.SMTP = smtplib.SMTP_SSL(*address, hostname, context=tls)
    else:
        server = smtplib.SMTP(*address, hostname)
    try:
        server.ehlo_or_helo_if_needed()
        if url.scheme == "smtp" and url.username:
            if not server.has_extn("starttls"):
                return Result("the mail server offers no STARTTLS, which a login needs", True)
            server.starttls(context=tls)
        elif url.scheme == "smtp" and server.has_extn("starttls"):
            # Many relays sign their own certificates. This mail would otherwise go in clear, so
            # any certificate will do, and so will a server that then declines.
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            with contextlib.suppress(smtplib.SMTPResponseException):
                server.starttls(context=tls)
        if url.username:
            server.ehlo_or_helo_if_needed()
            if not server.has_extn("auth"):
                return Result("the mail server takes no login, but smtp_url has one", True)
            server.login(unquote(url.username), unquote(url.password or ""))
        server.send_message(mail, to_addrs=[recipient])
        return Result()
    finally:
        # A failed farewell must not have an accepted mail sent again.
        with contextlib.suppress(OSError):
            if server.sock:
                server.sock.settimeout(_QUIT_TIMEOUT_S)
            server.quit()


def _cause(code: int, reply: bytes | str) -> str | None:
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    words = re.sub(r"\S*@\S*", "", f"{code} {text}".lower())
    return next((cause for sign, cause in _REFUSALS.items() if re.search(sign, words)), None)


def _refusal(code: int, cause: str) -> Result:
    return Result(f"the mail server {cause} (code {code})", may_pass=code < 500)


if __name__ == "__main__":
    json.dump(main(json.load(sys.stdin)), sys.stdout)
