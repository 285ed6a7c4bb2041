"""A sweep under --key never skips a trial, or runs one twice."""

import pytest

from vramq.broker.errors import InputError
from vramq.service import Service
from vramq.service.models import Principal
from vramq.submission.job_requests import RequestBuilder


@pytest.fixture
def submit(rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def submit(rows=None, **given):
        if rows:
            (tmp_path / "jobs").write_text(rows)
            given["file"] = "jobs"
        requests = RequestBuilder().build(None if rows else ["true"], {"key": "K"} | given)
        return Service(rig.store, Principal("ada")).submit(requests).receipts

    return submit


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"param": "lr=1,2"}, {"param": "lr=0.5,1,2"}, r"key 'K#0' of this job \(lr=0.5\).* job 1"),
        ({"array": "0-1"}, {"array": "2-3"}, "index=2"),
        ({"rows": "echo a\necho b"}, {"rows": "echo a\necho c\necho b"}, "jobs line 2: .* job 2"),
        ({"rows": "command,env\nls,A=1\nls,A=2"}, {"rows": "command,env\nls,A=2"}, "line 2"),
        ({"param": "a=1,2", "key": "K{a}"}, {"param": ("a=1", "b=1"), "key": "K{a}"}, "'K1'"),
        ({"array": "0-1"}, {"param": ("a=1,2", "b=1,2"), "key": "L{a}"}, "get the key 'L1'"),
    ],
)
def test_a_key_that_would_hide_a_trial_is_refused(rig, submit, first, second, message):
    submit(**first)
    with pytest.raises(InputError, match=message):
        submit(**second)
    assert rig.store.jobs.last_id() == 2


@pytest.mark.parametrize(
    ("first", "second", "receipts"),
    [
        ({"param": "lr=1,2"}, {"param": "lr=1,2,3", "vram": "2G"}, [(1, 1), (2, 1), (3, 0)]),
        (
            {"param": "lr=1,2", "key": "K{lr}"},
            {"param": "lr=0,2,1", "key": "K{lr}"},
            [(3, 0), (2, 1), (1, 1)],
        ),
        (
            {"rows": "command,key\necho a,[a]\necho b,b"},
            {"rows": "command,key\necho c,c\necho a,[a]\necho b,b"},
            [(3, 0), (1, 1), (2, 1)],
        ),
        ({"rows": "command,key\nls,a\nls,[b]"}, {"rows": "command,key\nls,[b]"}, [(2, 1)]),
        ({"rows": "ls"}, {"rows": "ls\nls"}, [(1, 1), (2, 0)]),
    ],
)
def test_only_the_new_trials_of_a_changed_sweep_are_queued(submit, first, second, receipts):
    submit(**first)
    assert submit(**second) == receipts
    assert submit(**second) == [(id, True) for id, _ in receipts]
