"""The outbox and its sender, against receivers on loopback."""

import contextlib
import ssl
import subprocess

import pytest
from aiosmtpd.smtp import AuthResult

from tests.support.processes import free_port, until
from tests.support.receivers import SECRET, MailServer
from tests.support.rig import Rig
from vramq.broker import notifications
from vramq.broker.errors import InputError
from vramq.broker.options import Options
from vramq.broker.store import keys
from vramq.client.job_requests import RequestBuilder
from vramq.scheduler import notifier
from vramq.service import Service
from vramq.service.models import Principal
from vramq.views import details


def send(rig):
    """Makes every message due, and has a new notifier try each."""
    for subject in rig.command("ZRANGE", keys.OUTBOX, 0, -1):
        rig.command("ZADD", keys.OUTBOX, 0, subject)
    sender = notifier.Notifier(rig.store, rig.settings)
    sender.send_due()
    for thread in sender._threads:
        thread.join()


def shown(rig, job_id):
    return details.describe(Service(rig.store, Principal("ada")).details(job_id))


def ended(rig, exit_code=0, **options):
    job_id, member = rig.run(**options)
    rig.finish(member, exit_code=exit_code)
    return job_id


def test_a_job_sends_one_message_and_its_address_shows_nowhere(rig, new_webhook):
    hook = new_webhook()
    job_id, member = rig.run(notify=hook.url, name="<!channel> `@all` & co")
    send(rig)
    assert (hook.bodies, shown(rig, job_id).fields["Notification"]) == ([], "not sent yet")
    rig.finish(member, exit_code=3)
    send(rig), send(rig)
    [body] = hook.bodies
    assert body["text"].startswith("Job 1 (`&lt;!channel&gt; '@all' &amp; co`) failed: `exited 3`.")
    assert body["job"] == rig.job(job_id).info().model_dump(mode="json") | {"at_risk": False}
    assert shown(rig, job_id).fields["Notification"] == "sent"
    service = Service(rig.store, Principal("ada"))
    assert SECRET not in repr(service.details(job_id)) + repr(body)


def test_a_group_sends_one_message_when_its_last_job_ends_and_one_after_a_retry(rig, new_webhook):
    hook = new_webhook()
    jobs = [rig.run(notify=hook.url, group="lr", vram="1G") for _ in range(3)]
    rig.submit(group="lr", begin="1d")
    for (_, member), exit_code in zip(jobs, (0, 1, 0), strict=True):
        send(rig)
        assert hook.bodies == []
        rig.finish(member, exit_code=exit_code)
    send(rig)
    [body] = hook.bodies
    assert body["text"].startswith("Group `lr` has ended: 2 complete, 1 failed.\nJobs that went")
    assert (body["group"]["name"], body["group"]["counts"]) == ("lr", {"complete": 2, "failed": 1})
    rig.store.control.retry([rig.job(2)])
    rig.finish(rig.start(2))
    send(rig)
    assert [body["text"] for body in hook.bodies[1:]] == ["Group `lr` has ended: 3 complete."]


@pytest.mark.parametrize(
    ("statuses", "requests", "status"),
    [
        ([503, 429], 3, "sent"),
        ([500] * 20, 8, "failed after 8 tries: the receiver answered with status 500"),
        ([404], 1, "failed after 1 try: the receiver answered with status 404"),
        ([302], 1, "failed after 1 try: the receiver answered with status 302"),
    ],
)
def test_tries_are_bounded_and_no_redirect_is_followed(
    rig, new_webhook, statuses, requests, status
):
    hook = new_webhook(*statuses)
    job_id = ended(rig, notify=hook.url)
    for _ in range(10):
        send(rig)
    assert hook.paths == [f"/{SECRET}"] * requests
    assert shown(rig, job_id).fields["Notification"] == status


def test_a_receiver_that_is_down_or_silent_shows_as_such(rig, new_webhook, monkeypatch):
    down = ended(rig, notify=f"http://127.0.0.1:{free_port()}/{SECRET}")
    send(rig)
    assert shown(rig, down).fields["Notification"] == (
        "failed after 1 try: the receiver cannot be reached (Connection refused). "
        "It will be tried again"
    )
    hook = new_webhook()
    hook.is_open.clear()
    monkeypatch.setattr(notifier, "_TIMEOUT_S", 1)
    silent = ended(rig, notify=hook.url)
    send(rig)
    assert "took too long" in shown(rig, silent).fields["Notification"]


def test_a_message_outlives_a_sender_that_dies_and_an_end_during_its_delivery(rig, new_webhook):
    hook = new_webhook()
    job_id = ended(rig, notify=hook.url)
    taken = rig.store.outbox.take(600)
    assert rig.store.outbox.take(600) is None
    rig.store.control.retry([rig.job(job_id)])
    rig.cancel(job_id)
    rig.store.outbox.settle(taken, None, None)
    assert rig.store.outbox.take(600)
    send(rig)
    assert [body["job"]["state"] for body in hook.bodies] == ["cancelled"]


def test_a_slow_receiver_delays_no_other(rig, new_webhook):
    slow, quick = new_webhook(), new_webhook()
    slow.is_open.clear()
    jobs = [ended(rig, notify=hook.url) for hook in (slow, quick)]
    sender = notifier.Notifier(rig.store, rig.settings)
    sender.send_due()
    until(lambda: shown(rig, jobs[1]).json["notification"]["is_sent"])
    assert not shown(rig, jobs[0]).json["notification"]["tries"]
    slow.is_open.set()
    for thread in sender._threads:
        thread.join()


def test_mail_goes_through_the_configured_server(store):
    with contextlib.closing(MailServer()) as server:
        rig = Rig(store, smtp_url=f"smtp://{server.host}", smtp_from="queue@example.org")
        rig.join()
        ended(rig, notify="mailto:ada@example.org", name="größe <1>")
        send(rig)
    [(recipients, mail)] = server.mails
    assert (recipients, mail["From"]) == (["ada@example.org"], "queue@example.org")
    assert mail["Subject"].startswith("vramq: Job 1 (größe <1>) completed.")


@pytest.mark.parametrize("scheme", ["smtp", "smtps"])
def test_a_login_to_the_mail_server_goes_over_tls(store, tmp_path, monkeypatch, scheme):
    certificate, key = tmp_path / "crt", tmp_path / "key"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=m -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    logins = []
    options = {"tls_context": tls} if scheme == "smtp" else {"ssl_context": tls}
    server = MailServer(
        authenticator=lambda *given: logins.append(tuple(given[-1])) or AuthResult(success=True),
        auth_require_tls=scheme == "smtp",
        **options,
    )
    with contextlib.closing(server):
        rig = Rig(store, smtp_url=f"{scheme}://ada:p%40ss@{server.host}")
        rig.join()
        ended(rig, notify="mailto:ada@example.org")
        send(rig)
        assert logins == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        send(rig)
    assert (logins, len(server.mails)) == ([(b"ada", b"p@ss")], 1)


def test_mail_without_a_server_is_refused_at_once(rig):
    requests = RequestBuilder().build(["true"], {"notify": "mailto:ada@example.org"})
    with pytest.raises(InputError, match="no mail server"):
        Service(rig.store, Principal("ada")).submit(requests)


def test_the_sender_checks_the_allowed_hosts_again(rig, new_webhook):
    hook = new_webhook()
    job_id = ended(rig, notify=hook.url)
    rig.command("HSET", keys.META, "shared", 1)
    send(rig)
    assert hook.paths == []
    assert "notify_hosts" in shown(rig, job_id).fields["Notification"]


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://Chat.example/hooks/a", True),
        ("https://chat.example:443/a", True),
        ("http://bot.example:8065?a", True),
        ("mailto:ada@example.org", True),
        ("https://chat.example:8443/a", False),
        ("http://bot.example/a", False),
        ("https://chat.example.other.example/chat.example", False),
        ("https://example.org/", False),
        ("mailto:ada@chat.example", False),
    ],
)
def test_only_listed_hosts_are_allowed(url, is_allowed):
    allowed = "chat.example,bot.example:8065,@example.org"
    refusal = notifications.why_refused(notifications.parse(url), allowed, is_shared=True)
    assert (refusal is None) == is_allowed


@pytest.mark.parametrize(
    "url",
    [
        f"https://chat.example@other.example/{SECRET}",
        f"https://chat.example\\@other.example/{SECRET}",
        f"https://chat.example#@other.example/{SECRET}",
        f"https://chat.example/{SECRET}\r\nHost: other",
        f"file:///{SECRET}",
        f"mailto:{SECRET}@example.org,b@other.example",
        f"mailto:{SECRET}%other.example@example.org",
        SECRET,
    ],
)
def test_an_unclear_address_is_refused_without_being_quoted(url):
    with pytest.raises(InputError, match="notify: give a webhook") as refusal:
        Options.parse({"notify": url})
    assert SECRET not in str(refusal.value)


def test_a_port_that_would_wrap_around_is_refused():
    with pytest.raises(InputError, match="A port is at most 65535"):
        Options.parse({"notify": "https://chat.example:99999/a"})
