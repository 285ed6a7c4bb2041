"""The real Apptainer and OpenSSH, a small image, and a registry on loopback that serves it."""

import fcntl
import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support import conda

_PROGRAMS = ["sh", "cat", "env", "grep", "mkdir", "sleep"]
_OCI = "application/vnd.oci.image"
NO_TLS = {"APPTAINER_NO_HTTPS": "true"}
# The image has no Python, so a test that needs one lends it this machine's.
WITH_PYTHON = {"APPTAINER_BIND": f"/usr/lib,{sys.base_prefix},{sys.prefix}"}


def installed(package):
    """Returns the folder of its programs. It is in our environment, where every account sees it."""
    prefix = Path(sys.prefix) / "conda-forge" / package
    prefix.mkdir(parents=True, exist_ok=True)
    with open(prefix / "installed", "a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)
        if not note.tell():
            conda.install(package, prefix)
            note.write("yes")
    return prefix / "bin"


def _files():
    """Returns this machine's files by their names in the image."""
    programs = {f"bin/{name}": shutil.which(name) for name in _PROGRAMS}
    needed = subprocess.check_output(["ldd", *programs.values()], text=True)
    libraries = re.findall(r"(/\S+) \(0x", needed)
    return programs | {f"usr/{path[1:].removeprefix('usr/')}": path for path in libraries}


def _layer():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as tar:
        for name, path in _files().items():
            tar.add(path, name)
        for name in ("etc/passwd", "etc/group"):
            tar.addfile(tarfile.TarInfo(name))
        for name in ("lib", "lib64"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            tar.addfile(link)
    return packed.getvalue()


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


class Registry(ThreadingHTTPServer):
    """Its one image sets IN_IMAGE and a PATH, and has an entry point that fails."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.image = f"docker://localhost:{self.server_port}/small:1"
        self.asked = []
        layer = _layer()
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": ["PATH=/bin", "IN_IMAGE=yes"], "Entrypoint": ["/bin/false"]},
            "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
        }
        self.files = {}
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": self._add("config.v1+json", json.dumps(config).encode()),
            "layers": [self._add("layer.v1.tar+gzip", gzip.compress(layer, 1))],
        }
        digest = self._add("manifest.v1+json", json.dumps(manifest).encode())["digest"]
        self.files |= {"1": self.files[digest], "": ("application/json", b"{}")}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def _add(self, kind, data):
        self.files[_digest(data)] = f"{_OCI}.{kind}", data
        return {"mediaType": f"{_OCI}.{kind}", "digest": _digest(data), "size": len(data)}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        kind, data = self.server.files.get(self.path.rpartition("/")[2], (None, b""))
        self.send_response(200 if kind else 404)
        self.send_header("Content-Type", kind or "text/plain")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", _digest(data))
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass
