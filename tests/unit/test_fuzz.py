"""Each of our parsers gives a value or an InputError for any input. pytest's timeout bounds it."""

import contextlib
import json
import math
import tracemalloc
from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import builders
from vramq.broker import units
from vramq.broker.config.options import OPTIONS
from vramq.broker.errors import InputError
from vramq.gpu_worker.worker import outcomes, progress, vram_errors
from vramq.gpu_worker.worker.figures import Figures
from vramq.submission import pitfalls, placeholders, sweeps

pytestmark = pytest.mark.usefixtures("_in_a_folder_of_its_own")
thorough = settings(max_examples=3 * settings().max_examples)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


NUMBERS = made_of(*"019.,-+:%eE GMkhmsdTZ", "99", "now", "9999-12-31", "0001-01-01", "inf", "nan")
SHELL = made_of(*"{}$'\"\\&|>;#()\n\r\0 a", "{lr}", "${lr}", "{a.b}", "wait", "<<", "cd", "\udc80")
TABLE = made_of(*',;\t\n\r"{} 1.\0', "command", "vram", "env", "lr", "{lr}", "ls", "array", "after")
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | NUMBERS | SHELL,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(SHELL, inner, max_size=3),
    max_leaves=5,
)
KEYS = st.sampled_from([*OPTIONS, "command", "array", "param", "lr", "file"])


@pytest.fixture(scope="module")
def _in_a_folder_of_its_own(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("fuzz")), pytest.MonkeyPatch.context() as patch:
        # Otherwise a generated array may rightly make a million jobs.
        patch.setattr(sweeps, "MOST_JOBS", 50)
        yield


def drafted(command=None, **given):
    """The commands, or none if they are refused, which must be done in one printable line."""
    try:
        jobs = builders.new_jobs(command, **given)
    except InputError as error:
        jobs, refusal = None, str(error)
    if jobs is None:
        assert refusal
        assert refusal.isprintable()
        return []
    assert all(text.isprintable() for text in pitfalls.warnings(jobs))
    commands = [list(job.spec.command) for job in jobs]
    assert 1 <= len(commands) <= sweeps.MOST_JOBS
    assert all(words and words[0] and "\0" not in "".join(words) for words in commands)
    return commands


def written(name, data):
    with open(name, "wb") as file:
        file.write(data if isinstance(data, bytes) else data.encode(errors="surrogateescape"))
    return name


def test_sound_input_of_each_kind_is_accepted():
    """The tests below would also pass if everything were refused."""
    both = [["true", "1"], ["true", "2"]]
    assert drafted(["true", "{index}"], array="1-2") == both
    assert drafted(["true", "{lr}"], param=["lr=1,2", "a.b=1"]) == both
    rows = (json.dumps({"command": ["true", "{lr}"], "lr": lr}) for lr in (1, 2))
    files = {"jobs": "true 1\ntrue 2", "j.csv": "command,lr\ntrue {lr},1\ntrue {lr},2"}
    for name, text in (files | {"j.jsonl": "\n".join(rows)}).items():
        assert drafted(file=written(name, text)) == both, name


@thorough
@given(NUMBERS | st.floats() | st.integers() | st.timedeltas() | st.datetimes())
def test_sizes_durations_and_dates(value):
    with contextlib.suppress(InputError):
        assert 1 <= units.parse_size(value) <= 1 << 30
    with contextlib.suppress(InputError):
        assert 0 <= units.parse_duration(value) <= 3650 * 86400
    with contextlib.suppress(InputError):
        assert isinstance(units.parse_moment(value), datetime | timedelta)


@thorough
@given(NUMBERS, SHELL, SHELL, st.booleans())
def test_arrays_parameters_and_placeholders(array, value, command, shell):
    for program, index in drafted(["true", "{index}"], array=array):
        assert (program, index) == ("true", str(int(index)))
    for words in drafted([command], param=[f"lr={value}", "a.b=1"], shell=shell):
        assert "{" in command or words[-1] == command
    assert placeholders.fill(command, {}) == placeholders.fill_script(command, {}) == command


@thorough
@given(st.sampled_from(["jobs", "j.csv", "j.jsonl"]), SHELL | TABLE | st.binary(), st.booleans())
def test_job_files(name, data, shell):
    drafted(file=written(name, data), shell=shell)


@thorough
@given(st.dictionaries(KEYS, JSON, max_size=3))
def test_json_lines_with_any_value_under_any_key(row):
    for words in drafted(file=written("j.jsonl", json.dumps({"command": ["true", "{lr}"]} | row))):
        assert row.keys() & {"command", "shell"} or (words[0], len(words)) == ("true", 2)


@thorough
@given(made_of(*"0159.e-%|/ [<:\r\n", "100%|", "1/2 ", "[00:01<", "9" * 400) | st.binary())
def test_progress_lines(text):
    data = text if isinstance(text, bytes) else text.encode()
    for claim in filter(None, [progress.from_claims(data), progress.from_bars(data)]):
        assert 0 <= claim.fraction <= 1
        assert (claim.message or "").isprintable()


@thorough
@given(st.lists(JSON.map(json.dumps) | SHELL, max_size=4))
def test_report_files(lines):
    figures = json.loads(Figures(written("report", "\n".join(lines))).current() or "{}")
    for value in figures.values():
        assert value is None or isinstance(value, str) or math.isfinite(value)


@pytest.mark.parametrize("piece", [*"1.{['\"\\ %&,", "1%|", "1% ", "{a.", "1s", '"a":', "a \\\n"])
@pytest.mark.slow
def test_long_runs_of_one_piece_take_bounded_time_and_memory(piece):
    text = piece * (100_000 // len(piece))
    tracemalloc.start()
    try:
        for parse in (units.parse_size, units.parse_duration, units.parse_moment):
            with contextlib.suppress(InputError):
                parse(text)
        assert drafted(["true"], array=text) == []
        assert len(drafted([text], param="lr=1", shell=True)) <= 1
        for name in ("jobs", "j.csv", "j.jsonl"):
            assert len(drafted(file=written(name, text), shell=True)) <= 1
        for read in (
            progress.from_claims,
            progress.from_bars,
            outcomes.last_exception,
            vram_errors.ran_out_of_vram,
        ):
            read(text.encode())
        assert Figures(written("report", text)).current() is None
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()
