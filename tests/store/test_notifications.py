"""The outbox and its sender, against receivers on loopback."""

import contextlib
import ssl
import subprocess
from unittest import mock

import pytest
from aiosmtpd.smtp import AuthResult

from tests.support.processes import free_port, until
from tests.support.receivers import SECRET, MailServer
from tests.support.rig import Rig
from vramq.broker.config import notify_addresses
from vramq.broker.config.options import Options
from vramq.broker.errors import InputError
from vramq.broker.store import keys
from vramq.scheduler import notifier, sender
from vramq.service import Service
from vramq.service.models import Principal
from vramq.submission.job_requests import RequestBuilder
from vramq.views import details


@pytest.fixture(autouse=True)
def _no_pace(monkeypatch):
    monkeypatch.setattr(notifier, "_PACE_S", 0)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The file of a self-signed certificate for 127.0.0.1, and a server's context with it."""
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=m -addext subjectAltName=IP:127.0.0.1"
    command = ["openssl", *request.split(), "-out", folder / "crt", "-keyout", folder / "key"]
    subprocess.run(command, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(folder / "crt", folder / "key")
    return folder / "crt", tls


def start_sending(rig):
    sending = notifier.Notifier(rig.store, rig.settings)
    sending.send_due()
    return sending


def join(sending):
    for thread in sending._threads.values():
        thread.join()


def send(rig, *, end_pauses=True):
    """Makes every message due, and has a new notifier try each."""
    for subject in rig.command("ZRANGE", keys.OUTBOX, 0, -1):
        rig.command("ZADD", keys.OUTBOX, 0, subject)
    if end_pauses:
        rig.command("DEL", keys.RECEIVERS)
    join(start_sending(rig))


def mailed(store, server, smtp_url="smtp://{}", **settings):
    """Sends one mail, closes the server, and returns what `show` says of it."""
    with contextlib.closing(server):
        rig = Rig(store, smtp_url=smtp_url.format(server.host), **settings)
        rig.join()
        job_id = ended(rig, notify="mailto:sender.helo@example.org")
        send(rig)
    return shown(rig, job_id).fields["Notification"]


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
    outbox, digest = rig.store.outbox, rig.job(job_id).notify
    taken = outbox.take(digest, 600)
    assert (outbox.take(digest, 600), outbox.due_receivers()) == (None, {})
    rig.store.control.retry([rig.job(job_id)])
    rig.cancel(job_id)
    outbox.settle(taken, None, None, pause_s=0)
    assert outbox.take(digest, 600)
    send(rig)
    assert [body["job"]["state"] for body in hook.bodies] == ["cancelled"]


def test_a_script_that_runs_twice_takes_and_settles_one_message(rig, new_webhook, monkeypatch):
    hook, script = new_webhook(500), rig.store.connection.script
    jobs = [ended(rig, notify=hook.url) for _ in range(3)]
    monkeypatch.setattr(rig.store.connection, "script", lambda *a: [script(*a), script(*a)][1])
    send(rig)
    assert [body["job"]["id"] for body in hook.bodies][:3] == jobs
    assert [shown(rig, id).json["notification"]["is_sent"] for id in jobs[1:]] == [True, True]


def test_a_sender_whose_lease_has_passed_on_changes_nothing(rig, new_webhook):
    outbox, digest = rig.store.outbox, rig.job(ended(rig, notify=new_webhook().url)).notify
    late, current = outbox.take(digest, 0), outbox.take(digest, 600)
    outbox.settle(late, None, None, pause_s=0)
    assert rig.command("ZRANGE", keys.OUTBOX, 0, -1) == [current.subject]


def test_a_receiver_that_hangs_gets_one_message_at_a_time_and_delays_no_other(rig, new_webhook):
    slow, quick = new_webhook(), new_webhook()
    slow.is_open.clear()
    *waiting, last = [ended(rig, notify=hook.url) for hook in [slow] * 24 + [quick]]
    sendings = [start_sending(rig), start_sending(rig)]
    until(lambda: slow.bodies and shown(rig, last).json["notification"]["is_sent"])
    assert len(slow.bodies) == 1
    assert not any(shown(rig, id).json["notification"]["tries"] for id in waiting)
    rig.command("DEL", keys.OUTBOX)
    slow.is_open.set()
    for sending in sendings:
        join(sending)


def test_a_host_that_hangs_with_many_addresses_delays_no_other(rig, new_webhook, monkeypatch):
    monkeypatch.setattr(notifier, "_MOST_THREADS_PER_HOST", 2)
    slow, quick = new_webhook(), new_webhook()
    slow.is_open.clear()
    *_, last = [ended(rig, notify=url) for url in [*(slow.url + n for n in "123"), quick.url]]
    sending = start_sending(rig)
    until(lambda: len(slow.bodies) >= 2 and shown(rig, last).json["notification"]["is_sent"])
    sending.send_due()
    assert len(rig.store.outbox.due_receivers()) == 1
    slow.is_open.set()
    join(sending)
    sending.send_due()
    join(sending)
    assert len(slow.bodies) == 3


def test_a_receiver_is_paced(rig, new_webhook, monkeypatch):
    monkeypatch.setattr(notifier, "_PACE_S", 600)
    monkeypatch.setattr(notifier, "time", mock.Mock())
    hook = new_webhook()
    ended(rig, notify=hook.url), ended(rig, notify=hook.url)
    send(rig), send(rig, end_pauses=False)
    assert len(hook.bodies) == 1
    send(rig)
    assert len(hook.bodies) == 2


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_holds_every_message_to_that_address_and_no_other(rig, new_webhook, status):
    hook = new_webhook((status, {"Retry-After": "600"}))
    ended(rig, notify=hook.url), ended(rig, notify=hook.url)
    before = rig.uptime()
    send(rig)
    assert rig.command("ZCOUNT", keys.OUTBOX, before + 600_000, "inf") == 1
    ended(rig, notify=hook.url), ended(rig, notify=f"{hook.url}-other")
    send(rig, end_pauses=False)
    assert [body["job"]["id"] for body in hook.bodies] == [1, 4]
    send(rig)
    assert [body["job"]["id"] for body in hook.bodies[2:]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("60", 60),
        (" 1.5 ", 1.5),
        ("Sun, 06 Nov 1994 08:51:37 GMT", 120),
        ("Sunday, 06-Nov-94 08:51:37 GMT", 120),
        ("Sun Nov  6 08:51:37 1994", 120),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("Sun, 06 Nov 99999999999 08:00:00 GMT", 0),
        ("9" * 400, 86400),
        *[(text, 0) for text in ("", "-5", "nan", "soon")],
    ],
)
def test_retry_after_is_seconds_or_a_date_on_the_receivers_clock(new_webhook, text, seconds):
    hook = new_webhook((429, {"Retry-After": text, "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}))
    assert sender._post(hook.url, {}).retry_after_s == seconds


def test_a_proxy_that_is_down_is_named(rig, new_webhook, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    job_id = ended(rig, notify=new_webhook().url)
    send(rig)
    assert "or the proxy cannot be reached" in shown(rig, job_id).fields["Notification"]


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
def test_a_login_to_the_mail_server_goes_over_tls(store, certificate, monkeypatch, scheme):
    certificate, tls = certificate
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
        job_id = ended(rig, notify="mailto:ada@example.org")
        send(rig)
        assert logins == []
        assert "the mail server has a certificate" in shown(rig, job_id).fields["Notification"]
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        send(rig)
    assert (logins, len(server.mails)) == ([(b"ada", b"p@ss")], 1)


def test_a_relay_that_wants_full_names_gets_them(store):
    def refuse(session, envelope):
        if "." not in session.host_name or "." not in envelope.mail_from.partition("@")[2]:
            return "504 5.5.2 Need a fully-qualified name"
        return None

    assert mailed(store, MailServer(refuse)) == "sent"


@pytest.mark.parametrize(
    ("full_name", "smtp_from", "greeting"),
    [
        ("lab.example.org", "q@other.example", "lab.example.org"),
        ("lab", "Queue <q@example.org>", "example.org"),
        ("lab", "", "lab.localdomain"),
    ],
)
def test_the_greeting_has_a_domain_on_any_host(monkeypatch, full_name, smtp_from, greeting):
    monkeypatch.setattr("socket.gethostname", lambda: "lab")
    monkeypatch.setattr("socket.getfqdn", lambda: full_name)
    assert sender._full_hostname(smtp_from) == greeting


def test_a_relay_that_wants_starttls_and_no_login_gets_the_mail(store, certificate):
    server = MailServer(tls_context=certificate[1], require_starttls=True)
    assert (mailed(store, server), len(server.mails)) == ("sent", 1)


def test_an_accepted_mail_counts_as_sent_whatever_follows(store):
    assert mailed(store, MailServer(farewell="421 Closing")) == "sent"


@pytest.mark.parametrize(
    ("reply", "blame"),
    [
        ("550 5.1.1 <sender.helo@example.org>: User unknown", "refused the address (code 550)"),
        ("504 5.5.2 <lab>: Helo command rejected", "refused this host's name in the greeting"),
        ("553 5.1.8 Domain not found", "refused the sender, which smtp_from sets"),
        ("554 5.7.1 Relay access denied", "does not take this mail from this host"),
        ("530 5.7.0 Authentication required", "wants a login in smtp_url"),
        ("450 4.2.0 Greylisted", "refused the address (code 450). It will be tried again"),
    ],
)
def test_a_refusal_blames_what_the_relay_refused(store, reply, blame):
    said = mailed(store, MailServer(lambda *_: reply))
    assert (f"the mail server {blame}" in said, "example.org" in said) == (True, False), said


def test_a_login_never_goes_in_clear(store):
    said = mailed(store, MailServer(auth_require_tls=False), "smtp://ada:secret@{}")
    assert "offers no STARTTLS" in said


def test_a_wrong_login_is_named(store, certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    said = mailed(store, MailServer(tls_context=certificate[1]), "smtp://ada:wrong@{}")
    assert "refused the login in smtp_url" in said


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
    refusal = notify_addresses.why_refused(notify_addresses.parse(url), allowed, is_shared=True)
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
