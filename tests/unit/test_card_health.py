import pytest

from vramq.gpu_worker.agent.devices import Health
from vramq.gpu_worker.agent.health import FaultHistory, News, problem_of
from vramq.gpu_worker.worker.outcomes import died_without_fabric


def after(*readings):
    """Returns the history and the last news. A reading is Xids and health, one second apart."""
    history = FaultHistory()
    return history, [history.note(*each, now) for now, each in enumerate(readings)][-1]


@pytest.mark.parametrize("xid", [13, 31, 43, 45, 68, 109, 63, 92])
def test_a_jobs_own_xid_or_a_notice_is_no_fault(xid):
    history, news = after(([xid], Health()))
    assert (news, history.explains_a_failure(1)) == (News(), False)


@pytest.mark.parametrize(
    ("xid", "fix"), [*((n, "--gpu-reset") for n in (48, 64, 95, 119, 120, 999)), (79, "Reboot")]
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
