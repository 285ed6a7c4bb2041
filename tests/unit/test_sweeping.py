"""From `array`, `param` and `file` to jobs."""

import os
import subprocess

import pytest

from broker.errors import InputError
from vramq.client import sweeping
from vramq.client.drafting import Drafter


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draft(command=None, **given):
    return sweeping.draft(Drafter(), command, given)


def from_file(name, data, command=None, **given):
    with open(name, "wb") as file:
        file.write(data if isinstance(data, bytes) else data.encode())
    jobs = draft(command, file=name, **given)
    return [(job.spec.command, job.shape.request.vram_mb, job.priority) for job in jobs]


def test_they_multiply_into_one_group_and_fill_only_their_own_names():
    command = ["t", "{lr}/{index}", '{"k": {other}}']
    jobs = draft(command, array="0-4:4%3", param=("lr=1e-3,1e-4",), vram="{index}1G", key="k")
    assert [job.spec.command[1] for job in jobs] == ["1e-3/0", "1e-3/4", "1e-4/0", "1e-4/4"]
    last = jobs[-1]
    assert (last.spec.command[2], last.max_running) == ('{"k": {other}}', 3)
    assert (last.spec.env["VRAMQ_ARRAY_INDEX"], last.shape.request.vram_mb) == ("4", 41 << 10)
    assert (len({job.group for job in jobs}), len({job.key for job in jobs})) == (1, 4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"array": "5-1"}, "like 0-15%4"),
        ({"array": "0-3%0"}, "max_running"),
        ({"array": "0-999999999"}, "over 1,000,000 jobs"),
        ({"param": "lr"}, "like lr=1e-3,1e-4"),
        ({"param": ["a=1", "a=2"]}, "given twice"),
        ({"param": "lr=1", "name": "{LR}"}, "Did you mean {lr}"),
        ({"max_running": 2}, "caps a group"),
    ],
)
def test_bad_sweeps(given, message):
    with pytest.raises(InputError, match=message):
        draft(["true"], **given)


@pytest.mark.parametrize(
    "value", ["a b", "$(touch x)", "`touch x`", "'; touch x; '", '"; touch x; "', "*", "é\\"]
)
@pytest.mark.parametrize("script", ["{v}", '"{v}"', "'{v}'", '"$(printf %s {v})"'])
@pytest.mark.parametrize("form", ["--shell", "sh -c"])
def test_a_value_stays_text_in_a_shell(value, script, form):
    command = [*(["sh", "-c"] if form == "sh -c" else []), f"printf %s {script}"]
    [job] = draft(command, param={"v": [value]}, shell=form == "--shell")
    assert (
        subprocess.check_output(job.spec.command, env=os.environ | job.spec.env, text=True) == value
    )
    assert os.listdir() == []


CLEAN = "command,vram,priority\npython t.py 'José B',7.5G,4\nls,,\n"
EXPECTED = [(["python", "t.py", "José B"], 7680, 4), (["ls"], None, 3)]
SAME = {
    "clean.csv": CLEAN,
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "pandas.csv": CLEAN.replace(",4", ",4.0"),
    "latin.csv": CLEAN.encode("cp1252"),
    "tabs.txt": CLEAN.replace(",", "\t"),
    "german.csv": CLEAN.replace(",", ";").replace("7.5", "7,5"),
    "loose.csv": "My sweep\n\n Command , VRAM ,--priority\n,,\n" + CLEAN.partition("\n")[2],
    "j.jsonl": '{"command": ["python", "t.py", "José B"], "VRAM": "7.5G", "priority": 4}'
    '\n\n{"command": "ls"}',
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it(name):
    assert from_file(name, SAME[name]) == EXPECTED


def test_one_command_a_line_takes_the_flags_as_defaults():
    lines = "\ufeff# first\r\necho 'a, b'\r\n\r\nls # it's last\r\n"
    assert from_file("jobs", lines, vram="1G") == [(["echo", "a, b"], 1024, 3), (["ls"], 1024, 3)]


def test_columns_fill_the_placeholders_of_a_command():
    table = "LR;vram\n0,001;8G\n"
    assert from_file("p.csv", table, ["t", "{lr}"]) == [(["t", "0.001"], 8192, 3)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("j.csv", "command,vrma\nls,8G\n", "line 2: 'vrma' is no option.*Did you mean vram"),
        ("j.csv", "command,vram\nls,8G\nls,lots\n", "line 3: vram: 'lots' is not a size"),
        ("j.csv", "command,vram\n,8G\n", "line 2: There is no command"),
        ("j.csv", "command;vram\nls;1.500M\n", "line 2: vram '1.500M' is ambiguous"),
        ("j.csv", "comand,vram\nls,1G\n", "Is the column 'comand' meant"),
        ("j.csv", "command\n", "has no jobs"),
        ("j.txt", "ls\necho 'a\n", "line 2: .* Check its quotes"),
        ("j.txt", "ls >out\n", "line 1: .* Add --shell"),
        ("j.jsonl", '{"command": "ls"}\n{oops\n', "line 2: this is no JSON object"),
        ("j.jsonl", '{"command": "ls", "gpu": 2}\n', "Did you mean gpus"),
    ],
)
def test_a_bad_file_names_its_line(name, text, message):
    with pytest.raises(InputError, match=message):
        from_file(name, text)


def test_a_comma_can_be_part_of_a_value():
    jobs = draft(["true"], param="h=[1,2],a\\,b,c")
    assert [job.params["h"] for job in jobs] == ["[1,2]", "a,b", "c"]
