import pytest

from vramq.broker.config import settings
from vramq.broker.config.setting_values import fake_sizes
from vramq.broker.config.settings import load_settings
from vramq.broker.errors import InputError
from vramq.broker.host.home import Home


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(settings, "MACHINE_FILE", tmp_path / "machine.toml")
    (tmp_path / "vramq").mkdir()
    return settings.settings_files()


def test_flag_beats_variable_beats_users_file_beats_machines(files, monkeypatch):
    user, machine = files
    assert load_settings().max_jobs is None
    machine.write_text("max_jobs = 1\nheartbeat_s = 7")
    assert load_settings().max_jobs == 1
    user.write_text("max_jobs = 2")
    assert load_settings().max_jobs == 2
    monkeypatch.setenv("VRAMQ_MAX_JOBS", "3")
    assert load_settings(max_jobs=None).max_jobs == 3
    assert load_settings(max_jobs="4").max_jobs == 4
    assert load_settings().heartbeat_s == 7


def test_a_file_from_windows_with_tables_and_lists(files):
    files[0].write_bytes(b"\xef\xbb\xbfdevices = [0, 2]\r\n[capabilities]\r\nnvlink = true\r\n")
    loaded = load_settings()
    assert (loaded.devices, loaded.capabilities) == ("0,2", {"nvlink": "true"})


def test_keys_may_have_capitals_and_tables_are_joined(files):
    files[0].write_text("ENFORCE = true\n[capabilities]\nZone = 'east'")
    files[1].write_text("[capabilities]\nZone = 'west'\nrack = 7")
    loaded = load_settings()
    assert (loaded.enforce, loaded.capabilities) == (True, {"Zone": "east", "rack": "7"})


def test_capabilities_from_a_variable(monkeypatch):
    monkeypatch.setenv("VRAMQ_CAPABILITIES", "zone=east,cuda=12")
    assert load_settings().capabilities == {"zone": "east", "cuda": "12"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"hartbeat_s = 1", "'hartbeat_s' in .*config.toml is unknown. Did you mean heartbeat_s"),
        (b"heartbeat_s = 'fast'", "'heartbeat_s' in .*config.toml: 'fast' is not allowed"),
        (b"strategy = 'bestfit'", "Did you mean best-fit"),
        (b"url = ", "config.toml is not valid TOML"),
        (b"url = 'localhost:6379'", "must start with redis://"),
        ("name = 'a'".encode("utf-16"), "Save it as UTF-8"),
        (b"heartbeat_s = 100", "at least twice heartbeat_s"),
    ],
)
def test_a_bad_file_is_named_with_the_fix(files, content, message):
    files[0].write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_settings()


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("VRAMQ_OFFLINE_AFTER_S", "2m")
    with pytest.raises(InputError, match="VRAMQ_OFFLINE_AFTER_S: '2m'"):
        load_settings()


def test_the_default_home_is_per_hostname(monkeypatch):
    homes = []
    for name in ("node1", "node2"):
        monkeypatch.setattr("socket.gethostname", lambda name=name: name)
        homes.append(load_settings().home)
    assert [home.name for home in homes] == ["node1", "node2"]


def test_homes_with_long_paths_get_short_sockets_of_their_own(tmp_path):
    first, second = (Home(tmp_path / ("x" * 120) / name).redis_socket for name in "ab")
    assert first != second
    assert len(str(first)) < 100


def test_fake_gpus():
    assert fake_sizes("2x24G, 1x80G,46068M") == [24576, 24576, 81920, 46068]
    for bad in ("2x", "0x24G", "2x24", "two", "", "999x1G"):
        with pytest.raises(InputError):
            fake_sizes(bad)
