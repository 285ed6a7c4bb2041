"""Which files an upload holds, and that no name or link leads outside a folder, either way."""

import base64
import io
import json
import os
import stat
import subprocess
import zipfile
from unittest import mock

import pytest

from vramq.broker.errors import InputError
from vramq.client import fetching
from vramq.gpu_worker.job import uploads as on_host
from vramq.submission import uploads


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


@pytest.mark.parametrize("has_git", [True, False])
def test_it_leaves_out_what_git_ignores_and_what_belongs_to_one_machine(tmp_path, has_git):
    kept = {".gitignore": "\ufeff*.pt\r\ndata/\r\n", "a/.gitignore": "!small.pt", "a/small.pt": ""}
    left = ["big.pt", "a/data/set", "env/pyvenv.cfg", "env/lib/x.py", "a/__pycache__/x.pyc"]
    write(tmp_path, kept | {"é b.py": ""} | dict.fromkeys(left, ""))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    (tmp_path / "ignored.pt").symlink_to("/etc")
    os.mkfifo(tmp_path / "pipe")
    if has_git:
        subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert uploads._contents(tmp_path) == (sorted([*kept, "é b.py"]), {"link": "a"})
    (tmp_path / "datasets").symlink_to("/usr")
    with pytest.raises(InputError, match="'datasets' is a link that leads outside"):
        uploads._contents(tmp_path)


@pytest.mark.parametrize(
    "entries",
    [
        {"../out": None},
        {"/out": None},
        {"link": "../.."},
        {"link": "..", "link/out": "x"},
        {"here": ".", "link": "here/.."},
    ],
)
def test_the_host_unpacks_nothing_that_leads_outside(tmp_path, entries):
    with zipfile.ZipFile(tmp_path / "zip", "w") as archive:
        for name, link in entries.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK if link else stat.S_IFREG) << 16
            archive.writestr(entry, link or "")
    (folder := tmp_path / "job").mkdir()
    with pytest.raises(ValueError, match="outside"):
        on_host._unpack(str(tmp_path / "zip"), folder)
    assert [path.name for path in folder.iterdir()] == ["draft"]


class Host:
    """Answers a fetch with these files, a few bytes at a time."""

    def __init__(self, files, links=()):
        listed = [{"name": n, "size": len(text), "mode": 0o4755} for n, text in files.items()]
        listed += [{"name": name, "size": 0, "link": link} for name, link in dict(links).items()]
        contents = "".join(f"{len(text)}\n{text}null\n" for text in files.values())
        self._data = io.BytesIO(f"{json.dumps({'files': listed})}\n{contents}".encode())

    def outputs(self, job_id, paths, name, offset, attempt):
        assert offset == self._data.tell()
        return base64.b64encode(self._data.read(7) or pytest.fail("It read past the end."))


def test_a_fetch_writes_nothing_outside_and_replaces_nothing(tmp_path):
    to, elsewhere = tmp_path / "to", tmp_path / "elsewhere"
    write(tmp_path, {"to/mine": "old", "to/same": "same", "elsewhere/file": "old"})
    (to / "away").symlink_to(elsewhere)
    (to / "link").symlink_to(elsewhere / "file")
    outside = ["../up", f"{elsewhere}/abs", "away/file"]
    files = dict.fromkeys([*outside, "mine", "mine/under", "link", "a/new"], "new") | {
        "same": "same"
    }
    links = {"out": "..", "later": "self/..", "self": ".", "a/last": "new"}

    done = fetching.fetch(Host(files, links), 1, [], to, overwrite=False)
    assert done._asdict() == {
        "written": ["a/new", "self", "a/last"],
        "unchanged": ["same"],
        "different": ["mine", "mine/under", "link"],
        "outside": [*outside, "out", "later"],
        "changing": [],
        "unreadable": [],
    }
    assert ((to / "mine").read_text(), (to / "a/last").read_text()) == ("old", "new")
    assert not (to / "a/new").stat().st_mode & stat.S_ISUID

    done = fetching.fetch(Host(files), 1, [], to, overwrite=True)
    assert (done.written, done.different) == (["mine", "link"], ["mine/under"])
    assert sorted(os.listdir(tmp_path)) == ["elsewhere", "to"]
    assert [(path.name, path.read_text()) for path in elsewhere.iterdir()] == [("file", "old")]
    assert not [*to.rglob(".vramq-*")]


@pytest.mark.parametrize(
    ("mode", "data", "is_whole"),
    [
        ("ab", b"more", True),
        ("wb", b"b" * (3 << 20), False),
        ("wb", b"", False),
        ("wb", b"b" * (4 << 20), False),
    ],
    ids=["appended", "rewritten", "cut", "rewritten larger"],
)
def test_a_file_that_is_written_over_during_a_fetch_does_not_arrive(tmp_path, mode, data, is_whole):
    old, work = b"a" * (3 << 20), tmp_path / "job" / "work"
    write(
        tmp_path,
        {"job/unpacked.json": '{"names": [], "stamp": 0}', "to/ck": "good", "job/work/z": "z"},
    )
    (work / "ck").write_bytes(old)

    class Sent(io.BytesIO):
        def write(self, chunk):
            if len(chunk) > 1000 and self.tell() < 1000:
                with (work / "ck").open(mode) as file:
                    file.write(data)
            return super().write(chunk)

    on_host.outputs(sent := Sent(), work.parent, [])
    host = mock.Mock(outputs=lambda *_, **__: base64.b64encode(sent.getvalue()))
    done = fetching.fetch(host, 1, [], tmp_path / "to", overwrite=True)
    assert (done.written, done.changing) == ((["ck", "z"], []) if is_whole else (["z"], ["ck"]))
    assert (tmp_path / "to" / "ck").read_bytes() == (old if is_whole else b"good")


def test_the_owners_program_ends_if_its_worker_has_died(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with pytest.raises(OSError, match="No such device"):
        on_host.main("sizes", str(fifo), str(tmp_path))
