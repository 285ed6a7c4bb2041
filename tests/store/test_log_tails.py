"""`logs --tail`, over long logs, cut logs, attempts, and hosts that are gone."""

import pytest

from vramq.broker.host.log_files import cut_middle
from vramq.service import Service
from vramq.service.models import Principal

LONG = b"".join(b"line %d\n" % number for number in range(200_000))


def tail(rig, lines):
    service = Service(rig.store, Principal("ada"))
    return b"".join(service.logs(1, tail=lines, note=lambda _: None))


def run_with_logs(rig, folder, *logs):
    """A log of None is on a host that does not answer."""
    rig.submit(retries=9)
    for port, log in enumerate(logs):
        rig.place()
        member, path = rig.member(1), folder / f"{port}.log"
        if log is not None:
            path.write_bytes(log)
        rig.store.members.claim(rig.host_id(), member.token, "spool", port + 1, str(path))
        rig.finish(member, exit_code=1, tail=b"stored 1\nstored 2\n")


@pytest.mark.parametrize(
    ("logs", "lines", "expected"),
    [
        ([b"a\nb\nc\n"], 2, b"b\nc\n"),
        ([b"a\nb\n\xffc"], 2, b"b\n\xffc"),
        ([b"a\nb\n"], 9, b"a\nb\n"),
        ([b"a\nb\n"], 0, b""),
        ([b""], 1, b""),
        ([b"a\nb\n", b"c\n"], 2, b"b\nc\n"),
        ([None, b"c\n"], 2, b"stored 2\nc\n"),
        ([None, b"c\n"], 1, b"c\n"),
        ([LONG], 150_000, LONG[LONG.index(b"line 50000\n") :]),
        ([LONG], 999_999, LONG),
    ],
    ids=range(10),
)
def test_the_last_lines_are_those_of_the_whole_output(rig, tmp_path, logs, lines, expected):
    run_with_logs(rig, tmp_path, *logs)
    assert tail(rig, lines) == expected


@pytest.mark.parametrize("limit", [8 << 10, 1500 << 10])
def test_the_last_lines_of_a_log_that_was_cut(rig, tmp_path, limit):
    run_with_logs(rig, tmp_path, LONG)
    cut_middle(str(tmp_path / "0.log"), limit)
    lines = (tmp_path / "0.log").read_bytes().splitlines(keepends=True)
    after_cut = limit // 2 // 12 - 1
    assert tail(rig, after_cut) == b"".join(lines[-after_cut:])
    assert tail(rig, 999_999) == LONG[-limit // 2 :]
