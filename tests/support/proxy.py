"""A proxy before a Redis. It can lose replies, and send new connections to another server."""

import contextlib
import select
import shutil
import socket
import tempfile
import threading
from pathlib import Path


class Proxy:
    def __init__(self, url):
        """`url` is that of a Redis on a Unix socket."""
        login, at, self.target = url.removeprefix("unix://").rpartition("@")
        self._folder = Path(tempfile.mkdtemp(prefix="vramq-test-"))
        self.url = f"unix://{login}{at}{self._folder}/socket"
        self.loses = lambda request: False
        """Is given each request. If it says so, Redis runs it, and the connection then breaks."""
        self.lost = 0
        self._listener = socket.create_server(f"{self._folder}/socket", family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def lose_the_reply_to(self, word):
        """Of the next request that holds these bytes."""
        before = self.lost
        self.loses = lambda request: self.lost == before and word in request

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        shutil.rmtree(self._folder)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with contextlib.suppress(OSError), client, socket.socket(socket.AF_UNIX) as server:
            server.connect(self.target)
            is_doomed = False
            while True:
                source = select.select([server, client], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                if source is client:
                    is_doomed = is_doomed or self.loses(data)
                    server.sendall(data)
                elif is_doomed and not data.startswith(b"-NOSCRIPT"):
                    self.lost += 1
                    return
                else:
                    client.sendall(data)
