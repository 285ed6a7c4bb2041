import pytest

from vramq.gpu_worker.agent.devices import Health
from vramq.gpu_worker.agent.health import FaultHistory, News, problem_of
from vramq.gpu_worker.worker.outcomes import died_without_fabric


def after(*readings):
    """Returns the history and the last news. A reading is Xids and health, one second apart."""
    history = FaultHistory()
    return history, [history.note(*each, now) for now, each in enumerate(readings)][-1]


# The first two lists are the whole of their classes in NVIDIA's catalogue, apart from 94.
IGNORE = "14 37 38 43 44 63 66 67 92 93 106 107 108 121 137 141 152 153 157 160 161"
RESTART_APP = (
    "8 11 13 25 31 32 39 40 41 60 68 69 70 71 72 75 76 77 80 82 83 84 85 86 88 89 96 97 98 99 "
    "100 101 102 103 104 105 126 127 128 129 130 131 132 133 134 135 139"
)
OTHERS = "45 109 144 145 146 147 148 149 154 162 163 164 165"
NO_FAULT = [int(xid) for xid in f"{IGNORE} {RESTART_APP} {OTHERS}".split()]


def test_only_these_xids_spare_the_card_and_its_jobs():
    spared = {xid for xid in range(1000) if after(([xid], Health()))[1] == News()}
    assert spared == {*NO_FAULT, 94}


def test_a_jobs_own_xid_or_a_notice_excuses_no_failure():
    history, _ = after((NO_FAULT, Health()))
    assert not history.explains_a_failure(1)


def test_a_jobs_own_xid_or_a_notice_hides_no_ecc_error():
    one = Health(ecc_errors=1)
    assert after(([], Health(ecc_errors=0)), (NO_FAULT, one), ([], one))[1].stops_jobs


@pytest.mark.parametrize("xid", [109, 145, 149])
def test_an_xid_that_may_be_fatal_is_so_when_the_driver_asks_for_a_reset(xid):
    history, news = after(([xid], Health()), ([154], Health(recovery_action=1)))
    assert (news.stops_jobs, history.explains_a_failure(2)) == (True, True)


@pytest.mark.parametrize(
    ("xid", "fix"),
    [*((n, "--gpu-reset") for n in (48, 64, 95, 119, 120, 150, 999)), (79, "Reboot")],
)
def test_any_other_xid_takes_the_card_out(xid, fix):
    _, news = after(([31, xid], None))
    assert (news.fault.startswith(f"Xid {xid}, "), fix in news.fault) == (True, True)
    assert news.stops_jobs


def test_a_contained_error_excuses_a_failure_for_a_while_and_spares_the_card():
    one = Health(ecc_errors=1)
    history, news = after(([], Health(ecc_errors=0)), ([], one), ([94], one), ([], one))
    assert (news, history.explains_a_failure(5), history.explains_a_failure(600)) == (
        News(),
        True,
        False,
    )


def test_an_ecc_error_is_reported_once():
    readings = [([], Health(ecc_errors=count)) for count in (0, 2, 2, 2)]
    assert [bool(after(*readings[:n])[1].fault) for n in (1, 2, 3, 4)] == [0, 0, 1, 0]


def test_jobs_that_outlived_a_fault_before_the_agents_start_go_on():
    _, news = after(([], Health(ecc_errors=1, recovery_action=1)))
    assert (bool(news.fault), news.stops_jobs) == (True, False)


@pytest.mark.parametrize(("action", "stops"), [(1, True), (2, True), (3, False), (4, False)])
def test_a_recovery_action_closes_the_card_and_may_stop_its_jobs(action, stops):
    health = Health(recovery_action=action)
    assert after(([], Health()), ([], health))[1].stops_jobs == stops
    assert problem_of(health).startswith("the driver asks")


WARNED = (
    "UserWarning: CUDA initialization: Unexpected error. Error 802: system not yet initialized\n"
)
RAISED = WARNED + 'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n'


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (RAISED + "RuntimeError: No CUDA GPUs are available\n", True),
        ("cuInit returned 802 -> system not yet initialized\n", True),
        (RAISED + "FileNotFoundError: data.csv\n", False),
        ("a.cu(3): error: duplicate label\n  case cudaErrorSystemNotReady:\n", False),
    ],
)
def test_error_802_counts_only_as_the_cause_of_death(output, expected):
    assert died_without_fabric(output.encode()) == expected
