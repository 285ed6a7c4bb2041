"""A supplied Redis 7, Redis 8 or Valkey, over TLS."""

import subprocess
from urllib.parse import quote

import pytest

from tests.support import conda, invariants
from tests.support.processes import free_port, until

pytestmark = pytest.mark.installs


@pytest.mark.parametrize(
    "package",
    [
        "redis-server 7.*",
        *(
            pytest.param(each, marks=pytest.mark.release)
            for each in ("redis-server 8.*", "valkey-server")
        ),
    ],
)
def test_over_tls(new_site, new_redis, tmp_path, package):
    bin = conda.install(package, tmp_path / "server") / "bin"
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([bin / "openssl", *request, *subject], check=True, capture_output=True)
    password = "p@ss/w:rd"
    new_redis(
        *("--bind", "127.0.0.1", "--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-key-file", key, "--tls-cert-file", certificate),
        *("--requirepass", password, "--appendonly", "yes"),
        program=bin / package.split()[0],
    )
    url = f"rediss://:{quote(password, safe='')}@127.0.0.1:{port}/2"
    site = new_site(VRAMQ_URL=f"{url}?ssl_ca_certs={certificate}", VRAMQ_KEEP_FOR="1h")
    assert "certificate" in site.run("ls", "--url", url, status=1).stderr

    site.up(flower=True)
    assert site.client.call("math:sqrt", [9], vram="4G").result(60) == 3
    jobs = site.client.submit_many([{"command": ["false"], "vram": "1G", "retries": 1}] * 300)
    assert {(info.state, info.attempts) for info in site.client.wait(jobs, 120)} == {("failed", 2)}
    gated = site.gated()
    gated.started()
    site.run("cancel", gated.job.id)
    assert gated.job.wait(60).state == "cancelled"
    # Celery's own connections work too.
    until(lambda: sum(row["status"] for row in site.flower("/workers?json=1")["data"]) == 3)
    invariants.check(site.store)
