import io

import pytest
from tqdm import tqdm

import vramq
from vramq.gpu_worker.worker import progress


def pair(claim):
    return claim and (claim.fraction, claim.message)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"0.1\n0.4 epoch 2\n", (0.4, "epoch 2")),
        (b"\xef\xbb\xbf0.4\tepoch 2 \r\n\r\n", (0.4, "epoch 2")),
        (b"40% loading", (0.4, "loading")),
        (b"1", (1, None)),
        (b"5e-2\n", (0.05, None)),
        (b"0.4\nnonsense\n7\n-1\nnan\n0,9\n", (0.4, None)),
        (b"0.4 \x1b[31m\xff\n", (0.4, "\\x1b[31m\ufffd")),
        (b"", None),
    ],
)
def test_claims(data, expected):
    assert pair(progress.from_claims(data)) == expected


@pytest.mark.parametrize(
    "style",
    [{}, {"ascii": True}, {"colour": "green"}, {"unit_scale": True}, {"ncols": 60}, {"ncols": 0}],
)
def test_real_tqdm_bars(style):
    output = io.StringIO()
    with tqdm(total=5000, desc="epoch 2", file=output, mininterval=0, **style) as bar:
        bar.update(2000)
    data = output.getvalue().encode() + b"saving, 99% sure\n"
    assert pair(progress.from_bars(data)) == (0.4, "epoch 2")


def test_the_outer_of_two_bars_counts():
    output = io.StringIO()
    with tqdm(total=4, file=output, mininterval=0) as outer:
        outer.update(1)
        with tqdm(total=10, file=output, mininterval=0, leave=False) as inner:
            inner.update(9)
            assert pair(progress.from_bars(output.getvalue().encode())) == (0.25, None)


def test_a_claim_beats_a_bar(tmp_path, monkeypatch):
    claims, log = tmp_path / "progress", tmp_path / "log"
    log.write_bytes(b"x" * 200_000 + b"\r 90%|#########| 9/10 [00:01<00:00]")
    assert pair(progress.current(claims, log)) == (0.9, None)
    monkeypatch.setenv("VRAMQ_PROGRESS", str(claims))
    vramq.progress(0.25, "two\nlines")
    assert pair(progress.current(claims, log)) == (0.25, "two lines")


def test_reporting_never_ends_a_job(tmp_path, monkeypatch):
    assert vramq.progress(0.5, "outside a job") is None
    monkeypatch.setenv("VRAMQ_PROGRESS", str(tmp_path / "gone" / "progress"))
    assert vramq.progress(0.5) is None
    monkeypatch.setenv("VRAMQ_PROGRESS", str(tmp_path / "progress"))
    vramq.progress(1.2)
    vramq.progress(float("nan"))
    assert pair(progress.from_claims((tmp_path / "progress").read_bytes())) == (1, None)
