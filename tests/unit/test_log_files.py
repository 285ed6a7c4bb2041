import os
import re

from hypothesis import given
from hypothesis import strategies as st

from vramq.broker.host import log_files

LIMIT = 4096


@given(st.lists(st.tuples(st.integers(1, 900), st.booleans()), max_size=20))
def test_a_follower_gets_each_line_once_and_in_order_and_hears_of_each_gap(tmp_path_factory, steps):
    path = tmp_path_factory.mktemp("logs") / "log"
    path.touch()
    printed, followed, offset = b"", b"", 0
    for lines, follow in [*steps, (1, True)]:
        text = b"".join(b"%07d\n" % (len(printed) // 8 + n) for n in range(lines))
        printed += text
        with path.open("ab") as file:
            file.write(text)
        if path.stat().st_size > LIMIT:
            log_files.cut_middle(str(path), LIMIT)
        assert path.stat().st_size <= LIMIT
        while follow and (chunk := log_files.read_chunk(str(path), offset)).data:
            followed, offset = followed + chunk.data, chunk.next_offset
    position = 0
    for piece, end in re.findall(rb"([0-9\n]*?)(?:\n\[vramq cut \D+\d+ to (\d+).*\n|\Z)", followed):
        assert piece == printed[position : position + len(piece)]
        position = int(end or position + len(piece))
    assert position == offset == len(printed)


def test_a_fifo_in_the_place_of_a_log_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "log")
    assert log_files.read_chunk(str(tmp_path / "log"), 0) is None
