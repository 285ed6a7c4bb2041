import pytest

from tests.support.builders import cluster, inventory, ready, request
from vramq.broker.model import fit
from vramq.broker.model.hosts import Host
from vramq.scheduler.planner import plan

CLUSTER = [
    inventory("a", [("NVIDIA A100-SXM4-80GB", 80)] * 2, capabilities={"zone": "east"}),
    inventory("b", [("NVIDIA A10", 22.5), ("NVIDIA GeForce RTX 4090", 23.6)], millicores=64000),
]


@pytest.mark.parametrize(
    ("capacity_mb", "advertised"),
    [(24164, 24), (24576, 24), (14930, 16), (46068, 48), (81004, 80), (143167, 141), (28000, 28)],
)
def test_the_advertised_size_books_the_whole_card(capacity_mb, advertised):
    [card] = inventory(cards=[capacity_mb / 1024]).cards
    assert fit.booking_mb(request(vram=f"{advertised}G"), card) == capacity_mb
    assert fit.booking_mb(request(vram=f"{advertised + 1}G"), card) > capacity_mb


@pytest.mark.parametrize(
    "options",
    [
        {"vram": "80G", "gpus": 2},
        {"vram": "24G", "host": "b"},
        {"gpu_type": "a100"},
        {"gpu_type": "rtx4090"},
        {"gpu_type": "A100", "require": "zone=east"},
        {"gpus": 0, "cpus": 64},
    ],
)
def test_possible(options):
    assert fit.why_never(request(**options), CLUSTER) is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"vram": "81G"}, "No card holds 81.0 GiB; the largest has 80.0 GiB"),
        ({"vram": "23.8G", "host": "b"}, "the largest has 23.6 GiB"),
        ({"vram": "40G", "gpu_type": "A10"}, "the largest has 22.5 GiB"),
        ({"gpus": 3}, "No host has 3 suitable GPUs of one model; the most is 2"),
        ({"gpus": 2, "host": "b"}, "the most is 1"),
        ({"gpu_type": "H100"}, "Use one of: NVIDIA A10, "),
        ({"host": "c"}, "No host is named 'c'. Use one of: a, b"),
        ({"require": "zone=west"}, "No host offers zone=west"),
        ({"vram": "40G", "cpus": 32}, "No suitable host has 32 cores; the most is 16"),
        ({"mem": "1T"}, "the most is 64.0 GiB"),
    ],
)
def test_impossible(options, reason):
    assert reason in fit.why_never(request(**options), CLUSTER)


def test_without_any_card_the_fix_names_both_ways_on():
    reason = fit.why_never(request(), [inventory(cards=[])])
    assert "--gpus 0" in reason
    assert "--fake-gpus" in reason


def unified():
    found = inventory(cards=[96], mem_mb=96 * 1024)
    return found.model_copy(update={"cards": [found.cards[0].model_copy(update={"unified": True})]})


@pytest.mark.parametrize(
    ("jobs", "started"),
    [
        ([{"vram": "40G", "mem": "30G"}, {"vram": "26G"}], 2),
        ([{"vram": "40G", "mem": "30G"}, {"vram": "27G"}], 1),
        ([{"vram": "40G", "mem": "30G"}, {"vram": "20G", "mem": "7G"}], 1),
        ([{"vram": "70G"}, {"gpus": 0, "mem": "27G"}], 1),
        ([{"gpus": 0, "mem": "27G"}, {"vram": "70G"}], 1),
        ([{"mem": "30G"}, {"gpus": 0}, {"gpus": 0, "mem": "1G"}], 2),
    ],
)
def test_on_unified_memory_vram_and_ram_are_one_pool(jobs, started):
    sets = [ready(number, **options) for number, options in enumerate(jobs, 1)]
    state = cluster([Host(unified())], sets, policy={"order": "fifo"})
    assert len(plan(state).placements) == started


def test_a_job_that_needs_more_than_the_unified_pool_is_refused():
    assert fit.why_never(request(vram="60G", mem="40G"), [unified()]) == (
        "--vram and --mem come from the same 96.0 GiB of unified memory. Ask for less in all"
    )
