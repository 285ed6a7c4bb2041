from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramq.broker.errors import InputError
from vramq.broker.units import format_duration, parse_duration, parse_moment, parse_size


@pytest.mark.parametrize(
    ("text", "mib"),
    [
        ("8G", 8192),
        ("8gb", 8192),
        ("8 GiB", 8192),
        ("8Gi", 8192),
        ("7.5G", 7680),
        (".5g", 512),
        ("512M", 512),
        ("1T", 1 << 20),
        ("0.1G", 103),
        ("256", 256),
        (8000, 8000),
    ],
)
def test_sizes(text, mib):
    assert parse_size(text) == mib


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("8", "8G or 8M"),
        (255, "ambiguous"),
        ("0G", "above zero"),
        ("-1G", "like 8G"),
        ("7,5G", "like 8G"),
        ("nan", "like 8G"),
        ("", "like 8G"),
        (True, "like 8G"),
        (8 * 1024**3, "bare number is MiB"),
    ],
)
def test_bad_sizes(text, hint):
    with pytest.raises(InputError, match=hint):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1h 30min", 5400),
        ("2d", 172800),
        ("0.5s", 0.5),
        ("2 hours", 7200),
        ("01:30:00", 5400),
        ("48:00:00", 172800),
        ("2-00:00:00", 172800),
        (timedelta(minutes=2), 120),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["90", 90, "1:30", "1h30", "5ms", "-5s", "", "soon", "99999d", timedelta(days=-1)]
)
def test_bad_durations(text):
    with pytest.raises(InputError):
        parse_duration(text)


def test_moments():
    assert parse_moment("2h") == parse_moment("now+2h") == timedelta(hours=2)
    assert parse_moment("2-00:00:00") == timedelta(days=2)
    assert parse_moment("2030-01-31T18:00+02:00") == datetime(2030, 1, 31, 16, tzinfo=UTC)
    assert parse_moment("2030-01-31T18:00 Z") == datetime(2030, 1, 31, 18, tzinfo=UTC)
    assert parse_moment("2030-01-31 18:00:00 +0200") == datetime(2030, 1, 31, 16, tzinfo=UTC)
    assert parse_moment("2030-01-31 18:00") == datetime(2030, 1, 31, 18).astimezone()


@pytest.mark.parametrize(
    "text", ["tomorrow", "18:00", "20300131", "2030-13-01", "2030-01-31T18:5", "5"]
)
def test_bad_moments(text):
    with pytest.raises(InputError, match="2h"):
        parse_moment(text)


@given(st.text("0123456789.:-+ Tgmhsd\n²", max_size=25))
def test_any_text_gives_a_value_or_one_line(text):
    for parse in (parse_size, parse_duration, parse_moment):
        try:
            outcome = repr(parse(text))
        except InputError as error:
            outcome = str(error)
        assert outcome.isprintable()


def test_durations_show_two_units():
    shown = [format_duration(seconds) for seconds in (0.5, 45, 185, 3720, 187200)]
    assert shown == ["0.5s", "45s", "3m05s", "1h02m", "2d04h"]
