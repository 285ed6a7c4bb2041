"""A log reads as a terminal would show it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramq.dashboard.log_routes import Terminal

NESTED = b"\router 0%\n\rinner 0%\x1b[A\n\rinner 50%\x1b[A\router 9%\n\rinner 99%\x1b[A"
PIECES = [b"\x1b", b"[", b"]", b"?", b";", b"1", b"38", b"m", b"A", b"H", b"J", b"K", b"\r", b"\n"]
PIECES += [b"\x1b[", b"\t", b"\b", b"\x07", b"\xc2\x9b", b"\xff", "é".encode(), "語".encode(), b"x"]


def shown(*chunks):
    terminal = Terminal()
    return [line for chunk in chunks for line in terminal.feed(chunk)] + terminal.screen()


def texts(lines):
    return ["".join(text for text, _ in line) for line in lines]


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
    assert shown(b"\x1b[1;31mred\x1b[0m plain \x1b[38;2;1;2;3mexact") == [
        [("red", "color:#ff7b72;font-weight:700"), (" plain ", ""), ("exact", "color:#010203")]
    ]


@given(st.lists(st.sampled_from(PIECES), max_size=40).map(b"".join), st.integers(0, 60))
def test_no_bytes_hide_what_follows_and_where_they_are_split_does_not_matter(data, split):
    data += b"\n\r\x1b[Kthe end"
    assert "the end" in texts(shown(data))
    assert shown(data[:split], data[split:]) == shown(data)
