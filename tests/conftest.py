import contextlib
import itertools
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import invariants, processes
from tests.support.clocks import Clock
from tests.support.forks import Forks
from tests.support.namespaces import Namespace
from tests.support.nvml import StandIn
from tests.support.proxy import Proxy
from tests.support.receivers import Webhook
from tests.support.redis_server import RedisServer
from tests.support.site import BIN, Site
from vramq.broker.store import Store
from vramq.gpu_worker.job.processes import adopt_orphans
from vramq.stack.redis_server import find_program

settings.register_profile("steady", deadline=None, derandomize=True, database=None)
# `make fuzz` picks this one. Tests that set their own number of examples scale it from this.
settings.register_profile("long", deadline=None, max_examples=3000, database=None, print_blob=True)
settings.load_profile("steady")


@pytest.fixture(scope="session", autouse=True)
def _surroundings(tmp_path_factory):
    """A real Redis on PATH, and nothing of the developer's own vramq in reach."""
    # All that the tests start, daemons too, then stays among this process's descendants.
    adopt_orphans()
    # Under nohup or `&` these are ignored, and all that we start would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    with pytest.MonkeyPatch.context() as patch:
        redis_folder = Path(find_program(print)).parent
        patch.setenv("PATH", f"{BIN}:{redis_folder}:{os.environ['PATH']}")
        for name in [
            name for name in os.environ if name.startswith(("VRAMQ_", "CUDA_", "SLURM_", "SBATCH_"))
        ]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _forks(_surroundings, request):
    with contextlib.closing(Forks()) as forks:
        Site.forks = None if request.config.getoption("no_forks") else forks
        yield forks


@pytest.fixture(scope="module", autouse=True)
def _no_process_is_left(_forks):
    yield
    assert processes.end_strays(spared=_forks.pids()) == []


@pytest.fixture
def new_redis():
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(RedisServer(*a, **k)))


@pytest.fixture(scope="module")
def _shared_redis():
    with contextlib.closing(RedisServer()) as server:
        yield server


@pytest.fixture
def store(_shared_redis):
    """An empty store, whose invariants are checked after the test."""
    _shared_redis.client.flushall()
    with contextlib.closing(Store(_shared_redis.url)) as store:
        yield store
        invariants.check(store)


@pytest.fixture
def new_namespace():
    with contextlib.ExitStack() as stack:
        yield lambda *a, **k: stack.enter_context(contextlib.closing(Namespace(*a, **k)))


@pytest.fixture
def new_site(tmp_path, new_redis, new_namespace):
    """Makes hosts. They are closed before any Redis or namespace that they may use."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(**variables):
            site = Site(tmp_path / f"site{next(numbers)}", **variables)
            return stack.enter_context(contextlib.closing(site))

        yield make


@pytest.fixture
def site(new_site):
    """A host on which nothing runs yet."""
    return new_site()


@pytest.fixture(scope="module")
def _shared_lab(request, tmp_path_factory):
    transport = getattr(request, "param", "redis")
    with contextlib.closing(Site(tmp_path_factory.mktemp("lab"))) as site:
        listen = (
            ["--api-listen", f"127.0.0.1:{processes.free_port()}"] if transport == "tls" else []
        )
        site.up("--capability", "zone=east", *listen)
        assert site.store.connection.open()
        if transport == "socket":
            site.variables["VRAMQ_URL"] = site.home.api_url
        if transport == "tls":
            site.variables |= {
                "VRAMQ_API_TOKEN": site.run("token", "create").stdout.strip(),
                "VRAMQ_API_CA": str(site.home.api_certificate),
                "VRAMQ_URL": f"https://{listen[1]}",
            }
        yield site


def pytest_generate_tests(metafunc):
    """Runs the tests that are marked `transports` through the API too, in `make test-api`."""
    marker = metafunc.definition.get_closest_marker("transports")
    if marker and "lab" in metafunc.fixturenames:
        # The tests of shared mode already work through the socket.
        in_ci = marker.kwargs.get("in_ci", ["tls"])
        over_api = [
            pytest.param(
                name, marks=[pytest.mark.api] + [pytest.mark.release] * (name not in in_ci)
            )
            for name in ("socket", "tls")
        ]
        metafunc.parametrize("_shared_lab", ["redis", *over_api], indirect=True, scope="module")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the tests that share a stack on one xdist worker. Others go to whichever is free."""
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs
        shared = {name for name, (*_, used) in fixtures.items() if used.scope == "module"}
        if shared - {"_no_process_is_left"}:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}.{item.path.stem}"))
    # A long test that starts last would leave the other workers idle.
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))


@pytest.fixture
def lab(_shared_lab):
    """A running stack with two simulated 24 GiB cards. It is idle before and after the test."""
    yield _shared_lab
    store, live = _shared_lab.store, ["queued", "starting", "running", "stopping"]
    _shared_lab.open_gates()
    store.control.cancel(store.jobs.find(store.jobs.in_states(live)), by="the tests")
    processes.until(lambda: not store.jobs.in_states(live))
    invariants.check(store)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_a_skip_in_ci((yield), needs_gpu=item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip_in_ci((yield), needs_gpu=False)


def _fail_a_skip_in_ci(report, needs_gpu):
    """Otherwise CI could pass on a machine that tests no shared mode and no upgrade."""
    if report.skipped and os.environ.get("CI") and not needs_gpu:
        report.outcome = "failed"
        report.longrepr = f"In CI, only a test that needs a GPU may skip. {report.longrepr}"
    return report


def pytest_addoption(parser):
    parser.addoption("--chaos", default="150,15,1", help="jobs, kills and seed of the chaos test")
    parser.addoption("--soak", default="20,1", help="kills and seed of the soak test")
    parser.addoption("--no-forks", action="store_true", help="start each command afresh")
    parser.addoption("--screenshots", action="store_true", help="save each page under --basetemp")


@pytest.fixture
def new_proxy():
    with contextlib.ExitStack() as stack:
        yield lambda url: stack.enter_context(contextlib.closing(Proxy(url)))


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path / "clock")


@pytest.fixture
def nvml(tmp_path):
    return StandIn(tmp_path / "nvml")


@pytest.fixture
def gate(tmp_path):
    """A file that processes wait for. It appears at the end of the test, if not before."""
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


@pytest.fixture
def new_webhook():
    with contextlib.ExitStack() as stack:
        yield lambda *statuses: stack.enter_context(contextlib.closing(Webhook(*statuses)))
