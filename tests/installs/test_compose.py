"""docker-compose.yml, without a Docker engine: parsed by Compose, and run as plain processes."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support import conda
from tests.support.processes import free_port, until
from tests.support.site import ROOT

pytestmark = pytest.mark.installs


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    if not (program := shutil.which("docker-compose")):
        prefix = conda.install("docker-compose", tmp_path_factory.mktemp("compose"))
        program = next(path for path in prefix.rglob("docker-compose") if path.is_file())
    command = [program, "--profile", "*", "config", "--format", "json"]
    env = os.environ | {"REDIS_PASSWORD": "r3dis", "FLOWER_PASSWORD": "fl0wer", "PWD": str(ROOT)}
    return json.loads(subprocess.check_output(command, env=env, cwd=ROOT))["services"]


def test_the_worker_reserves_cards_and_sees_the_hosts_pids(services):
    [devices] = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (devices["driver"], services["worker"]["pid"]) == ("nvidia", "host")
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_dockerfile_copies_all_that_the_wheel_needs():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    copied = {name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]}
    packages = {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"tests", "benchmarks"}
    assert copied == packages | {"cli.py", "pyproject.toml", "README.md", "LICENSE"}


def test_each_services_command_works(services, new_site):
    port = free_port()

    def variables(name):
        """As in the container, but on loopback."""
        swaps = {"0.0.0.0": "127.0.0.1", "redis:6379": f"127.0.0.1:{port}", "6379": str(port)}
        env = services[name]["environment"]
        return {
            key: next((value.replace(a, b) for a, b in swaps.items() if a in value), value)
            for key, value in env.items()
        }

    site = new_site(VRAMQ_URL=variables("scheduler")["VRAMQ_URL"])
    there = {
        "env": os.environ | variables("redis"),
        "cwd": site.folder,
        "stdout": subprocess.DEVNULL,
    }
    command, check = (
        [word.replace("$$", "$") for word in words]
        for words in (services["redis"]["command"], services["redis"]["healthcheck"]["test"])
    )
    redis = subprocess.Popen(command, **there)
    try:
        until(lambda: subprocess.run(check[1], shell=True, **there).returncode == 0)
        for name in services.keys() - {"redis"}:
            site.spawn(*services[name]["command"][1:], env=variables(name))
        until(lambda: site.json("workers")["active"] == 2)
        job = site.submit("true", vram="8G", host="simulated")
        job.result(60)
        until(site.home.daemon_file("flower", "json").exists)
        until(lambda: site.flower("/api/tasks").get(str(job.id), {}).get("state") == "SUCCESS")
        assert site.store.connection.command("CONFIG", "GET", "appendfsync")[1] == "always"
    finally:
        site.close()
        redis.terminate()
        redis.wait()


def test_jobs_get_the_shared_and_locked_memory_that_nccl_needs(services):
    worker = services["worker"]
    assert (int(worker["shm_size"]), worker["ulimits"]) == (8 << 30, {"memlock": -1})
