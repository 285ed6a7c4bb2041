"""Large sweeps are sent in parts."""

import pytest

import vramq
from tests.support.terminal import Terminal
from vramq.broker.store import keys
from vramq.submission import sending


@pytest.mark.transports
def test_a_sweep_in_parts_is_queued_whole_or_not_at_all(lab, monkeypatch):
    monkeypatch.setattr(sending, "PART", 3)
    before = lab.store.jobs.last_id()
    with pytest.raises(vramq.InputError, match="No card holds 99"):
        lab.submit("true", param="size=1,2,3,4,5,6,99", vram="{size}G")
    assert lab.store.jobs.last_id() == before
    assert lab.store.connection.command("KEYS", keys.STAGED + "*") == []

    options = {"array": range(8), "key": "once-{index}", "group": "parts"}
    jobs = lab.submit("echo", "{index}", **options)
    assert [job.wait(60).params for job in jobs] == [{"index": str(n)} for n in range(8)]
    assert {record.first_id for record in lab.store.jobs.find([j.id for j in jobs])} == {before + 1}
    assert lab.submit("echo", "{index}", **options) == jobs


@pytest.mark.slow
def test_a_large_sweep_shows_its_progress_on_a_terminal(lab):
    size, first = sending.PART + 1, lab.store.jobs.last_id() + 1
    terminal = Terminal(lab, "submit", "--array", f"1-{size}", "--begin", "1d", "true")
    assert terminal.status() == 0
    assert terminal.screen().startswith(f"{size:,} jobs queued: {first}-{first + size - 1} ")
    assert f"{size:,} of {size:,}" in terminal.text
