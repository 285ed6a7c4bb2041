import pytest

from vramq.broker import tables
from vramq.broker.errors import InputError

CLEAN = "name,size\nJosé,1.5\nbo,2\n"
SAVED = {
    "clean": CLEAN.encode(),
    "a byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "a column of remarks": "name,size,remarks\nJosé,1.5,ok\nbo,2,\n".encode(),
    "a byte that Windows-1252 lacks": b"name,size,remarks\nJos\xe9,1.5,\x81\nbo,2,\n",
    "Windows-1252": CLEAN.encode("cp1252"),
    "semicolons and decimal commas": "name;size\nJosé;1,5\nbo;2\n".encode(),
    "a title, empty rows and loose headers": "My jobs\n\n Name , SIZE\nJosé,1.5\n,\nbo,2".encode(),
}
BAD = {
    "name,sise\na,1\n": "line 1: no column is named 'sise'. Did you mean size?",
    "size\n1\n": "line 1: the header lacks name",
    "name,size\na,1\nb,big\n": "line 3: size is 'big'",
    "name,size\na,nan\n": "line 2: size is 'nan'",
    'name,size\na,"1,500"\n': "line 2: size '1,500' is ambiguous",
    "name;size\na;1.500\n": "Write 1500 or 1,500.",
    "name,size\na,1,5\n": "line 2: it has 3 cells",
    "name,size\n,1\n": "line 2: name is empty",
    "": "is empty",
}


def read(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    rows = tables.read(tmp_path / "t.csv", ["name"], ["size"])
    return [(row.text("name"), row.number("size")) for row in rows]


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_as_people_save_it(tmp_path, data):
    assert read(tmp_path, data) == [("José", 1.5), ("bo", 2)]


@pytest.mark.parametrize(("text", "message"), BAD.items())
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError) as caught:
        read(tmp_path, text.encode())
    assert message in str(caught.value)


def test_written_text_is_no_formula(tmp_path):
    tables.write(tmp_path / "t.csv", ["name", "size"], [["=1+1", -2]])
    assert (tmp_path / "t.csv").read_text() == "name,size\n'=1+1,-2\n"
