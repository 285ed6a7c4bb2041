"""A log reads as a terminal would show it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramq.dashboard.log_routes import earlier_lines, first_start
from vramq.dashboard.log_terminal import Terminal

NESTED = b"\router 0%\n\rinner 0%\x1b[A\n\rinner 50%\x1b[A\router 9%\n\rinner 99%\x1b[A"
PIECES = [b"\x1b", b"[", b"]", b"?", b";", b"1", b"38", b"m", b"A", b"H", b"J", b"K", b"\r", b"\n"]
PIECES += [b"\x1b[", b"\t", b"\b", b"\x07", b"\xc2\x9b", b"\xff", "é".encode(), "語".encode(), b"x"]


def shown(*chunks):
    terminal = Terminal()
    return [line for chunk in chunks for line in terminal.feed(chunk)] + terminal.screen()


def texts(lines):
    return ["".join(text for text, _ in line.pieces) for line in lines]


def copied(lines):
    return "".join(
        text + "\n" * (not line.wraps) for text, line in zip(texts(lines), lines, strict=True)
    )


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"a\r\nb\n\nc", ["a", "b", "", "c"]),
        (b"10%\r20%\r", ["20%"]),
        (b"a long one\r\x1b[Kshort", ["short"]),
        (b"1/9 \b\b\b\b2/9", ["2/9"]),
        (NESTED, ["outer 9%", "inner 99%"]),
        (b"\x1b]0;title\x07\x00\xff\ttab", ["\ufffd       tab"]),
        (b"\x1b]never ended\nnext", ["", "next"]),
        (b"\x1b[?25l\x1b[>4;2m\x1b[1;2;3A\x1b(Btext", ["text"]),
        ("⚠️ 語 <b>".encode(), ["⚠ 語 <b>"]),
        (b"before\n\x1b[H\x1b[2Jafter", ["before", "after"]),
        (b"a\nb\nc\x1b[A\r\x1b[J", ["a"]),
        (b"line\n" * 100, ["line"] * 100),
    ],
)
def test_text(data, lines):
    assert texts(shown(data)) == lines


def test_colours():
    (line,) = shown(b"\x1b[1;31mred\x1b[0m plain \x1b[38;2;1;200;3mexact")
    assert line.pieces == [
        ("red", "color:#ff7b72;font-weight:700"),
        (" plain ", ""),
        ("exact", "color:#01c803"),
    ]


def contrast(css):
    def luminance(colour):
        levels = [level / 255 for level in bytes.fromhex(colour)]
        linear = [v / 12.92 if v <= 0.04045 else ((v + 0.055) / 1.055) ** 2.4 for v in levels]
        return 0.05 + 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    colours = {"color": "e6edf3", "background": "0d1117"} | dict(re.findall(r"(\w+):#(\w+)", css))
    darker, lighter = sorted(map(luminance, colours.values()))
    return lighter / darker


def test_any_text_can_be_read_on_any_ground():
    def codes(base):
        named = [*range(base, base + 8), base + 9, *range(base + 60, base + 68)]
        exact = [f"{base + 8};2;{rgb}" for rgb in ("0;0;0", "0;0;139", "118;118;118", "255;0;0")]
        return [*named, *exact, *(f"{base + 8};5;{number}" for number in range(0, 256, 17))]

    pairs = [f"{text};{ground}" for text in codes(30) for ground in codes(40)]
    pairs += [f"{part};5;{number}" for part in (38, 48) for number in range(256)]
    looks = [f"{reverse};{pair}" for pair in pairs for reverse in (0, 7)]
    lines = shown("".join(f"\x1b[0;{look}mx\n" for look in looks).encode())
    found = dict(zip(looks, (contrast(line.pieces[0][1]) for line in lines), strict=True))
    assert {look: ratio for look, ratio in found.items() if ratio < 4.5} == {}


def test_dark_blue_is_lightened_and_stays_blue():
    (line,) = shown(b"\x1b[38;2;0;0;139mx")
    red, green, blue = bytes.fromhex(line.pieces[0][1].removeprefix("color:#"))
    assert red == green < blue - 40


@pytest.mark.parametrize(
    "line",
    ["x" * 1000, "x" * 1001, "x" * 50_000, "x" + " " * 2500 + "x", "a語" * 900, "1234567\t" * 300],
    ids=["a full row", "one more", "more than a screen", "spaces", "wide characters", "tabs"],
)
def test_a_long_line_stays_whole(line):
    text = f"before\n{line}.\n{line.strip()}\nafter\n"
    assert copied(shown(text.encode())) == text.expandtabs()


def test_a_tab_at_the_end_of_a_row_replaces_nothing():
    assert copied(shown(b"x" * 1000 + b"\ty")) == "x" * 1000 + " " * 8 + "y\n"


def test_a_row_that_is_erased_no_longer_wraps():
    assert copied(shown(b"x" * 1500 + b"\r\x1b[Kb\x1b[A\r\x1b[Ka")) == "a\nb\n"


@pytest.mark.parametrize("word", ["ab  ", "é語 ", "\x1b[31;1mred\x1b[0m "])
def test_a_line_stays_whole_wherever_a_window_begins_in_it(word):
    data = f"before\n{word * 400}.\n".encode()
    for cut in range(800, 820):
        skipped, is_mid_line = first_start(data[cut:])
        earlier, later = data[: cut + skipped], data[cut + skipped :]
        assert is_mid_line
        assert copied(earlier_lines(earlier, later) + shown(later)) == copied(shown(data))


def test_a_window_begins_at_a_line_if_it_has_one():
    assert first_start(b"x" * 50_000 + b"\nnext\n") == (50_001, False)


def test_an_earlier_window_has_the_last_state_of_each_bar():
    bar = b"".join(b"\r%d%%" % percent for percent in range(101))
    lines = earlier_lines(bar + b"\r\nsaved\n" + bar + b"\n" + bar[:50], bar[50:])
    assert texts(lines)[:3] == ["100%", "saved", "100%"]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join), st.integers(0, 60))
def test_no_bytes_hide_what_follows_and_where_they_are_split_does_not_matter(data, split):
    data += b"\n\r\x1b[Kthe end"
    assert "the end" in texts(shown(data))
    assert shown(data[:split], data[split:]) == shown(data)
