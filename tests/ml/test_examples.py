"""The examples that need PyTorch, on simulated cards and so on the CPU."""

import sys

import pytest

from tests.support.processes import until
from tests.support.site import ROOT

pytestmark = [pytest.mark.torch, pytest.mark.timeout(900)]
EXAMPLES = ROOT / "examples"
ON_CPU = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def test_plain_torchrun_trains_over_two_hosts(pair):
    output = pair.run(
        "submit",
        "--nodes",
        2,
        "--gpus",
        1,
        "--follow",
        "--",
        "torchrun",
        EXAMPLES / "ddp.py",
        env=ON_CPU,
    ).stdout
    for rank in (0, 1):
        assert f"[rank {rank}] {rank} of 2: y = 3.000 x + 1.000" in output


def test_two_plain_torchruns_share_a_host(pair):
    jobs = pair.submit("torchrun", EXAMPLES / "ddp.py", host="lab", array="1-2", env=ON_CPU)
    assert [info.state for info in pair.client.wait(jobs, 300)] == ["complete"] * 2


def test_a_model_split_over_unequal_cards_gives_the_same_logits(pair, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)("The quick brown fox", return_tensors="pt")
    expected = AutoModelForCausalLM.from_pretrained(name)(**tokens).logits
    command = [sys.executable, EXAMPLES / "shards.py", tmp_path / "logits.pt"]
    offline = ON_CPU | {"HF_HUB_OFFLINE": "1"}
    job = pair.submit(*command, vram=None, shard_layers=6, model_size="30G", env=offline)
    assert job.wait(600).state == "complete", job.logs()
    assert [m["layers"] for m in pair.json("show", job.id)["members"]] == [[0, 2], [2, 3], [3, 6]]
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, atol=1e-3, rtol=1e-4)


def test_200_embeddings_load_the_model_once_a_card_and_match_direct_calls(lab, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from embedding import embed

    texts = [f"This is sentence number {number}." for number in range(200)]
    expected = [embed(text) for text in texts]

    def loads():
        jobs = [lab.client.job(job["id"]) for job in lab.json("ls", "--all")]
        return [job.info().gpus for job in jobs for _ in range(job.logs().count("loading sent"))]

    def embed_all():
        vectors = list(lab.client.map(embed, texts, vram="2G", env=ON_CPU))
        assert vectors == [pytest.approx(vector, abs=1e-4) for vector in expected]
        return len(loads())

    # The first process may answer every call before the second has joined.
    until(lambda: embed_all() >= 2, timeout=300)
    assert sorted(loads()) == [[0], [1]]
