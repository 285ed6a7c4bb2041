"""The choice of the private Redis's program, and the repair of its files."""

import contextlib
import os
import shlex
import shutil
import subprocess

import pytest
import redis

from tests.support import conda
from tests.support.processes import until
from vramq.broker.errors import Error
from vramq.broker.host.home import Home
from vramq.stack import redis_server
from vramq.stack.saved_options import StackOptions

LOG_TAIL = "epoch 1\nfile saved: model.pt\n"
TORN_END = b"*3\r\n$3\r\nSE" + bytes(4096)
# Up to 7.2.4, Redis's checker mistakes a log for a manifest. Valkey 9 has base files of its own.
OTHER_SERVERS = ["redis-server 7.0.*", "redis-server 7.2.4.*", "valkey-server"]


def install(package, tmp_path_factory):
    return conda.install(package, tmp_path_factory.mktemp("server")) / "bin" / package.split()[0]


@pytest.fixture(
    scope="module",
    params=["PATH", *(pytest.param(name, marks=pytest.mark.installs) for name in OTHER_SERVERS)],
)
def program(request, tmp_path_factory):
    if request.param == "PATH":
        return shutil.which("redis-server")
    return install(request.param, tmp_path_factory)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


def remember(home, program):
    (home.folder("redis") / "program").write_text(str(program))


def append(path, data):
    path.write_bytes(path.read_bytes() + data)


@contextlib.contextmanager
def running(home, said=None, program=None):
    """Starts Redis as `up` does, yields a client, and then kills it."""
    command = redis_server.command(home, StackOptions(), print if said is None else said.append)
    process = subprocess.Popen([program or command[0], *command[1:]], cwd=home.folder("redis"))

    def answers():
        assert process.poll() is None
        with contextlib.suppress(redis.ConnectionError):
            return client.ping()

    try:
        with redis.Redis.from_url(home.redis_url, decode_responses=True, protocol=2) as client:
            until(answers)
            yield client
    finally:
        process.kill()
        process.wait()


def stand_in(folder, script, name="redis-server"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return folder / name


def old_server(folder, version="6.0.16"):
    return stand_in(folder, f"echo 'Redis server v={version} sha=00000000:0 bits=64'")


def test_whole_files_are_left_alone(home, program):
    remember(home, program)
    with running(home) as client:
        client.set("tail", LOG_TAIL)
    said = []
    with running(home, said) as client:
        assert (client.get("tail"), said) == (LOG_TAIL, [])


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_a_torn_end_is_cut_whatever_a_job_has_printed(home, program, is_rewritten):
    remember(home, program)
    with running(home) as client:
        client.set("early", LOG_TAIL)
        if is_rewritten:
            client.bgrewriteaof()
            until(lambda: not [*home.path.glob("redis/appendonlydir/*.1.incr.aof")])
        client.set("tail", LOG_TAIL)
    [log] = home.path.glob("redis/appendonlydir/*.incr.aof")
    append(log, TORN_END)
    with running(home) as client:
        assert client.mget("early", "tail") == [LOG_TAIL, LOG_TAIL]
    assert [copy.read_bytes() for copy in home.path.glob("redis/cut-*.aof")] == [TORN_END]


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_power_cut_as_redis_begins_a_new_log_is_repaired(home, program, is_listed):
    remember(home, program)
    with running(home) as client:
        client.set("tail", LOG_TAIL)
    files, said = home.path / "redis/appendonlydir", []
    append(files / "appendonly.aof.1.incr.aof", TORN_END)
    later = b"*3\r\n$3\r\nSET\r\n$5\r\nlater\r\n$1\r\n1\r\n" if is_listed else b""
    (files / "appendonly.aof.2.incr.aof").write_bytes(later)
    if is_listed:
        append(files / "appendonly.aof.manifest", b"file appendonly.aof.2.incr.aof seq 2 type i\n")
    with running(home, said) as client:
        assert client.mget("tail", "later") == [LOG_TAIL, None]
    assert [copy.read_bytes() for copy in home.path.glob("redis/cut-*.aof")] == [TORN_END + later]
    assert "lost" not in str(said)


@pytest.mark.parametrize("name", ["redis-server", "valkey-server"])
def test_servers_that_are_too_old_or_broken_are_passed_over(tmp_path, monkeypatch, name):
    good = stand_in(tmp_path / "d", f'exec {shlex.quote(shutil.which("redis-server"))} "$@"', name)
    bad = [old_server(tmp_path / "a"), old_server(tmp_path / "b", "6.2.7")]
    bad.append(stand_in(tmp_path / "c", "exit 127"))
    monkeypatch.setenv("PATH", os.pathsep.join(str(each.parent) for each in [*bad, good]))
    assert redis_server.find_program(print) == str(good)


def test_with_only_an_old_server_and_no_download_the_error_names_the_version(tmp_path, monkeypatch):
    async def fail(prefix):
        raise OSError("no network")

    monkeypatch.setenv("PATH", str(old_server(tmp_path / "bin").parent))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(redis_server, "install", fail)
    with pytest.raises(Error, match=r"no network.*version 7 or later"):
        redis_server.find_program(print)


def test_a_remembered_server_that_fails_for_now_is_kept(home, tmp_path):
    remember(home, broken := stand_in(tmp_path / "bin", "exit 127"))
    assert redis_server.command(home, StackOptions(), print)[0] == str(broken)


def keeps_the_data_of(old, home, end):
    remember(home, old)
    append(home.path / "redis/appendonly.aof", end)
    said = []
    with running(home, said) as client:
        assert client.get("tail") == LOG_TAIL
        client.set("later", 1)
    assert f"{old} is too old" in said[0]
    (home.path / "redis/appendonlydir/appendonly.aof.manifest").write_text("")
    with running(home) as client:
        return client.mget("tail", "later") == [LOG_TAIL, "1"]


@pytest.mark.parametrize("end", [b"", TORN_END], ids=["whole", "torn"])
def test_a_remembered_server_that_is_too_old_hands_over_its_data(home, tmp_path, end):
    write = f"*3\r\n$3\r\nSET\r\n$4\r\ntail\r\n${len(LOG_TAIL)}\r\n{LOG_TAIL}\r\n"
    (home.folder("redis") / "appendonly.aof").write_bytes(write.encode())
    assert keeps_the_data_of(old_server(tmp_path / "bin"), home, end)


@pytest.mark.installs
def test_a_real_redis_6_hands_over_its_rewritten_file(home, program, tmp_path_factory, monkeypatch):
    old = install("redis-server 6.2.*", tmp_path_factory)
    monkeypatch.setenv("PATH", os.pathsep.join([str(old.parent), os.path.dirname(program)]))
    with running(home, program=old) as client:
        client.set("tail", LOG_TAIL)
        client.bgrewriteaof()
        until(lambda: (home.path / "redis/appendonly.aof").read_bytes().startswith(b"REDIS"))
        client.set("other", LOG_TAIL)
    assert keeps_the_data_of(old, home, TORN_END)
