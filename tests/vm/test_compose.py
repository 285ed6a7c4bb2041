"""docker-compose.yml under a real Docker engine, which also builds its image."""

import json
import shlex

import pytest

from tests.support.processes import run
from tests.support.site import ROOT
from tests.vm import container_images

pytestmark = pytest.mark.vm

# This is bob's, whose uid is not the image's default.
FOLDER = "/home/bob/vramq"
PASSWORDS = {"REDIS_PASSWORD": "r3dis", "FLOWER_PASSWORD": "fl0wer"}
URL = f"redis://:{PASSWORDS['REDIS_PASSWORD']}@127.0.0.1:6379"
# The guest has no cards. In all else, the worker of the `gpu` profile stays as it is.
OVERRIDE = """
services:
  worker:
    deploy: !reset null
    environment:
      VRAMQ_FAKE_GPUS: 1x16G
"""
HOSTS = {"simulated-worker": "simulated", "worker": "docker"}
ASK_FLOWER = """
import base64, sys, urllib.request
login = {"Authorization": "Basic " + base64.b64encode(sys.argv[2].encode()).decode()}
request = urllib.request.Request("http://127.0.0.1:5555" + sys.argv[1], headers=login)
try:
    print(urllib.request.urlopen(request).read().decode())
except OSError as error:
    sys.exit(str(error))
"""


class Project:
    def __init__(self, guest):
        self.guest = guest

    def compose(self, words, variables=""):
        profiles = "--profile gpu --profile simulated"
        return self.guest.run(f"cd {FOLDER} && {variables} docker compose {profiles} {words}")

    def run(self, command, status=0):
        return self.guest.run(f"cd {FOLDER} && VRAMQ_URL={URL} {command}", "bob", status).stdout

    def write(self, name, text):
        self.run(f"printf %s {shlex.quote(text)} > {name}")

    def submit(self, host, *command, options=""):
        options += f" --no-env --vram 1G --host {host} --force --parsable"
        return int(self.run(f"submit {options} -- {shlex.join(command)}"))

    def output_of(self, job, attempts=1):
        """Waits for the job to complete."""
        self.run(f"vramq wait {job}", status=None)
        info, log = json.loads(self.run(f"vramq show --json {job}")), self.run(f"vramq logs {job}")
        assert (info["state"], info["attempts"]) == ("complete", attempts), (info, log)
        return log


def ask_flower(path, password=PASSWORDS["FLOWER_PASSWORD"]):
    return shlex.join(["python3", "-c", ASK_FLOWER, path, f"vramq:{password}"])


@pytest.fixture(scope="module")
def guest_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    with container_images.podman() as podman:
        podman.make_base(compiled=True)
        podman.make_redis()
        images = container_images.BASE, container_images.REDIS
        podman.run("save", "--multi-image-archive", f"--output={folder}/images.tar", *images)
    names = run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT)
    tar = ["tar", "--create", "--ignore-failed-read", "--files-from=-"]
    run(*tar, f"--file={folder}/source.tar", input=names, cwd=ROOT)
    yield [*folder.iterdir(), container_images.FACTS]
    (folder / "images.tar").unlink()


@pytest.fixture(scope="module")
def project(guest):
    project = Project(guest)
    guest.run("systemctl start docker && docker load --input /opt/tests/images.tar")
    guest.run(f"mkdir {FOLDER} && cd {FOLDER} && tar -xf /opt/tests/source.tar", "bob")
    project.run("cp /opt/tests/*.py .")
    settings = PASSWORDS | container_images.BUILD_ARGUMENTS
    project.write(".env", "".join(f"{name}={value}\n" for name, value in settings.items()))
    project.write("docker-compose.override.yml", OVERRIDE)
    project.compose("up --detach --build")
    return project


@pytest.mark.parametrize("host", HOSTS.values())
def test_a_job_has_an_account_a_home_and_the_images_variables(project, host):
    log = project.output_of(project.submit(host, "python3", "container_facts.py"))
    container_images.check_facts(json.loads(log))
    assert not [secret for secret in PASSWORDS.values() if secret in log]


def test_flower_shows_the_manuals_example_to_those_who_have_the_password(project):
    job = project.submit("simulated", "python3", "examples/train.py")
    project.output_of(job)
    project.guest.until(f"{ask_flower(f'/api/task/info/{job}')} | grep -q SUCCESS")
    assert "401" in project.guest.run(ask_flower("/api/tasks", "wrong"), status=1).stderr


def test_jobs_save_when_the_containers_go_and_run_again_in_new_ones(project):
    # The first attempt takes longer to stop than the ten seconds that Docker gives by default.
    script = """
        if [ $VRAMQ_ATTEMPT = 1 ]; then
            mkdir $0
            trap 'sleep 15; echo saved > $0/checkpoint; exit 143' TERM
            touch ~/kept $0/ready
            while :; do sleep 1; done
        fi
        echo found $(cat $0/checkpoint) $(ls ~)
    """
    jobs = [
        project.submit(host, "sh", "-c", script, host, options="--grace 5m")
        for host in HOSTS.values()
    ]
    for host in HOSTS.values():
        project.guest.until(f"test -e {FOLDER}/{host}/ready")
    project.compose("down")
    project.compose("up --detach")
    for job in jobs:
        assert "found saved kept" in project.output_of(job, attempts=2)


@pytest.mark.parametrize(("service", "host"), HOSTS.items())
def test_a_job_whose_container_is_killed_runs_again(project, service, host):
    script = "[ $VRAMQ_ATTEMPT = 2 ] || { touch $0; exec sleep infinity; }"
    job = project.submit(host, "sh", "-c", script, f"{host}.started")
    project.guest.until(f"test -e {FOLDER}/{host}.started")
    project.compose(f"kill {service}")
    project.compose(f"start {service}")
    project.output_of(job, attempts=2)


def test_another_uid_takes_over_even_if_the_image_was_not_built_for_it(project):
    project.compose("stop worker simulated-worker")
    project.compose("run --rm --no-deps --user 0 worker chown -R 4321:4321 /var/lib/vramq/home")
    project.compose("up --detach worker", "JOB_USER=4321:4321")
    code = "import getpass, os; os.mkdir(os.path.expanduser('~/.cache')); print(getpass.getuser())"
    assert project.output_of(project.submit("docker", "python3", "-c", code)) == "user4321\n"
