"""docker-compose.yml, without a Docker engine: its image is built, and its commands are run.

tests/vm/test_compose.py runs the file under Docker.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import conda
from tests.support.processes import free_port, until
from tests.support.site import JOBS, ROOT
from tests.vm import container_images

pytestmark = pytest.mark.installs

# Podman's chroot isolation cannot run a container, but it can run a further step of a build.
CHECK = """
FROM localhost/vramq
RUN /opt/vramq/entrypoint vramq worker --help
RUN /opt/vramq/entrypoint python3 /check/container_facts.py > /check/facts.json
"""


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    if not (program := shutil.which("docker-compose")):
        prefix = conda.install("docker-compose", tmp_path_factory.mktemp("compose"))
        program = next(path for path in prefix.rglob("docker-compose") if path.is_file())
    command = [program, "--profile", "*", "config", "--format", "json"]
    env = os.environ | {"REDIS_PASSWORD": "r3dis", "FLOWER_PASSWORD": "fl0wer", "PWD": str(ROOT)}
    env |= container_images.BUILD_ARGUMENTS
    return json.loads(subprocess.check_output(command, env=env, cwd=ROOT))["services"]


def test_the_worker_reserves_cards_and_sees_the_hosts_pids(services):
    [devices] = services["worker"]["deploy"]["resources"]["reservations"]["devices"]
    assert (devices["driver"], services["worker"]["pid"]) == ("nvidia", "host")
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_base_and_the_account_reach_every_service_that_is_built(services):
    for name in services.keys() - {"redis"}:
        assert services[name]["build"]["args"] == container_images.BUILD_ARGUMENTS


def test_the_image_builds_on_debians_own_python(tmp_path):
    check = tmp_path / "check"
    check.mkdir()
    check.chmod(0o777)
    shutil.copy(container_images.FACTS, check)
    (check / "Dockerfile").write_text(CHECK)
    arguments = [f"--build-arg={n}={v}" for n, v in container_images.BUILD_ARGUMENTS.items()]
    with container_images.podman() as podman:
        podman.make_base()
        podman.build(ROOT, "--tag=localhost/vramq", *arguments)
        config = json.loads(podman.run("inspect", "localhost/vramq"))[0]["Config"]
        podman.build(check, f"--volume={check}:/check")
    assert (config["Entrypoint"], config["Cmd"]) == (["/opt/vramq/entrypoint"], ["vramq", "worker"])
    container_images.check_facts(json.loads((check / "facts.json").read_text()))


def test_a_worker_passes_on_its_containers_variables_and_stops_its_jobs_with_it(new_site):
    site = new_site().up("--no-worker", cards=None)
    secrets = {"VRAMQ_URL": site.home.redis_url, "FLOWER_PASSWORD": "fl0wer"}
    own = {"CUDA_HOME": "/opt/cuda", "HOME": str(site.folder)} | secrets
    box = new_site(prefix=["sh", ROOT / "docker/entrypoint.sh"], **own)
    worker = box.spawn("worker", "--name", "box", "--fake-gpus", "1x24G")
    script = 'env; exec "$@"'
    saver = [sys.executable, JOBS / "saver.py", site.folder, "fork"]
    words = ["--no-env", "--vram", "1G", "--parsable", "--", "sh", "-c", script, "sh", *saver]
    job = site.run("submit", *words).stdout.strip()
    until((site.folder / "ready").exists)
    until(lambda: "CUDA_HOME=/opt/cuda\n" in site.run("logs", job).stdout)
    log = site.run("logs", job).stdout
    assert not [secret for secret in secrets.values() if secret in log]
    worker.terminate()
    assert worker.wait(60) == 0
    assert (site.folder / "checkpoint").read_text() == "42 after 1 signal"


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
