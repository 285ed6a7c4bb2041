"""A webhook and a mail server on loopback, for --notify."""

import email
import email.policy
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller

from tests.support.processes import free_port

SECRET = "s3cr3t-hook"


class Webhook:
    """It answers with `statuses` in turn and then with 200, but only while `is_open` is set.

    A status may come with headers, as a pair.
    """

    def __init__(self, *statuses):
        self.bodies, self.paths, self.is_open = [], [], threading.Event()
        self.is_open.set()
        statuses, webhook = list(statuses), self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                webhook.paths.append(self.path)
                body = self.rfile.read(int(self.headers["Content-Length"]))
                webhook.bodies.append(json.loads(body))
                webhook.is_open.wait()
                answer = statuses.pop(0) if statuses else 200
                status, headers = answer if isinstance(answer, tuple) else (answer, {})
                self.send_response_only(status)
                for name, value in (headers | {"Location": "/elsewhere"}).items():
                    self.send_header(name, value)
                self.end_headers()

            def do_GET(self):
                webhook.paths.append(self.path)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.host}/{SECRET}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.is_open.set()
        self._server.shutdown()
        self._server.server_close()


class MailServer:
    """`refuse` is given the session and the envelope at RCPT, and may return a refusal."""

    def __init__(self, refuse=lambda *_: None, farewell="221 Bye", **options):
        self.mails, self._refuse, self._farewell = [], refuse, farewell
        self._controller = Controller(self, "127.0.0.1", free_port(), ready_timeout=60, **options)
        self._controller.start()
        self.host = f"127.0.0.1:{self._controller.port}"

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        envelope.rcpt_tos.append(address)
        return self._refuse(session, envelope) or "250 OK"

    async def handle_QUIT(self, server, session, envelope):  # noqa: N802
        return self._farewell

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append((envelope.rcpt_tos, mail))
        return "250 OK"

    def close(self):
        self._controller.stop()
