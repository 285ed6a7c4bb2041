"""Makes the self-signed certificates of the API and of the private Redis.

Import it late, since `cryptography` is slow to load and most queues use only Unix sockets.
"""

import ipaddress
import socket
from datetime import datetime, timedelta, timezone
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from vramq.broker.host.home import write_atomically

_VALID_DAYS = 3650


def ensure(certificate: Path, key: Path, address: str) -> None:
    """Writes a certificate for a server that listens on the address, unless one is there."""
    if not (key.exists() and _covers(certificate, address)):
        _sign(certificate, key, address)


def _covers(certificate: Path, address: str) -> bool:
    try:
        found = x509.load_pem_x509_certificate(certificate.read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    names = found.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    wanted = ipaddress.ip_address(address)
    # Clients trust this very certificate, so it stays even if the host's addresses have changed.
    return wanted.is_unspecified or wanted in names.get_values_for_type(x509.IPAddress)


def _names(address: str) -> list[x509.GeneralName]:
    addresses = {"127.0.0.1", "::1", address}
    if ipaddress.ip_address(address).is_unspecified:
        own = (each for card in psutil.net_if_addrs().values() for each in card)
        addresses = {"::1", *(each.address for each in own if each.family == socket.AF_INET)}
    hostnames = {socket.gethostname(), socket.getfqdn(), "localhost"}
    return [
        *(x509.DNSName(name) for name in sorted(hostnames) if name.isascii()),
        *(x509.IPAddress(ipaddress.ip_address(each)) for each in sorted(addresses)),
    ]


def _sign(certificate: Path, key: Path, address: str) -> None:
    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(timezone.utc)
    subject = x509.Name.from_rfc4514_string("CN=vramq")
    signed = (
        x509.CertificateBuilder(subject, subject, private.public_key(), x509.random_serial_number())
        # A client's clock may be behind.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=_VALID_DAYS))
        .add_extension(x509.SubjectAlternativeName(_names(address)), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(private, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    # Without the certificate, a pair that was only half written is made again.
    certificate.unlink(missing_ok=True)
    write_atomically(key, secret.decode())
    write_atomically(certificate, signed.public_bytes(pem).decode())
    certificate.chmod(0o644)
