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
    """It answers with `statuses` in turn and then with 200, but only while `is_open` is set."""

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
                self.send_response(statuses.pop(0) if statuses else 200)
                self.send_header("Location", "/elsewhere")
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
    def __init__(self, **options):
        self.mails = []
        self._controller = Controller(self, "127.0.0.1", free_port(), ready_timeout=60, **options)
        self._controller.start()
        self.host = f"127.0.0.1:{self._controller.port}"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append((envelope.rcpt_tos, mail))
        return "250 OK"

    def close(self):
        self._controller.stop()
