"""The server's side of TLS, with the admin's certificate or else a self-signed one."""

import ipaddress
import socket
import ssl
import subprocess
from pathlib import Path

from vramq.broker.errors import Error, InputError
from vramq.broker.home import Home
from vramq.broker.settings import Settings

_VALID_DAYS = 3650


def server_context(settings: Settings, address: str) -> ssl.SSLContext:
    home = Home(settings.home)
    certificate = settings.api_certificate or home.api_certificate
    key = settings.api_key or home.folder("secrets") / "api.key"
    if not (settings.api_certificate or (certificate.exists() and key.exists())):
        _sign(certificate, key, address)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {certificate} with the key {key}: {error.strerror}. "
            "Give PEM files without a password, which the daemons' account can read."
        ) from None
    return context


def _sign(certificate: Path, key: Path, address: str) -> None:
    hostnames = {socket.gethostname(), socket.getfqdn(), "localhost"}
    addresses = {"127.0.0.1", "::1"}
    if not ipaddress.ip_address(address).is_unspecified:
        addresses.add(address)
    names = [
        *(f"DNS:{name}" for name in sorted(hostnames)),
        *(f"IP:{a}" for a in sorted(addresses)),
    ]
    command = [
        *("openssl", "req", "-x509", "-nodes", "-subj", "/CN=vramq", "-days", str(_VALID_DAYS)),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-addext", f"subjectAltName={','.join(names)}"),
        *("-addext", "keyUsage=digitalSignature,keyCertSign"),
        *("-keyout", str(key), "-out", str(certificate)),
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, umask=0o077)
    except (OSError, subprocess.CalledProcessError):
        raise Error(
            "Cannot make a certificate for the API. Install openssl, or set api_certificate and "
            "api_key."
        ) from None
    certificate.chmod(0o644)
