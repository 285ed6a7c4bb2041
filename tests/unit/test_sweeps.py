"""From `array`, `param` and `file` to jobs."""

import io
import json
import os
import subprocess

import pytest

from tests.support import builders
from vramq.broker.errors import InputError
from vramq.submission import pitfalls
from vramq.submission.job_requests import RequestBuilder


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draft(command=None, **given):
    return builders.new_jobs(command, **given)


def from_file(name, data, command=None, **given):
    with open(name, "wb") as file:
        file.write(data if isinstance(data, bytes) else data.encode())
    jobs = draft(command, file=name, **given)
    return [(job.spec.command, job.shape.request.vram_mb, job.options.priority) for job in jobs]


def test_they_multiply_into_one_group_and_fill_only_their_own_names():
    command = ["t", "{lr}/{index}", '{"k": {other}}']
    jobs = draft(command, array="0-4:4%3", param=("lr=1e-3,1e-4",), vram="{index}1G", key="k")
    assert [job.spec.command[1] for job in jobs] == ["1e-3/0", "1e-3/4", "1e-4/0", "1e-4/4"]
    last = jobs[-1]
    assert (last.spec.command[2], last.options.max_running) == ('{"k": {other}}', 3)
    assert (last.spec.env["VRAMQ_ARRAY_INDEX"], last.shape.request.vram_mb) == ("4", 41 << 10)
    assert (len({job.options.group for job in jobs}), len({job.options.key for job in jobs})) == (
        1,
        4,
    )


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
        ("j.csv", "command,vrma\nls,8G\n", "line 2: 'vrma' is not an option.*Did you mean vram"),
        ("j.csv", "command,vram\nls,8G\nls,lots\n", "line 3: vram: 'lots' is not a size"),
        ("j.csv", "command,vram\n,8G\n", "line 2: There is no command"),
        ("j.csv", "command;vram\nls;1.500M\n", "line 2: vram '1.500M' is ambiguous"),
        ("j.csv", "comand,vram\nls,1G\n", "Is the column 'comand' meant"),
        ("j.csv", "command\n", "has no jobs"),
        ("j.txt", "ls\necho 'a\n", "line 2: .* Check its quotes"),
        ("j.txt", "ls >out\n", "line 1: .* Add --shell"),
        ("j.jsonl", '{"command": "ls"}\n{oops\n', "line 2: this is not a JSON object"),
        ("j.jsonl", '{"command": "ls", "gpu": 2}\n', "Did you mean gpus"),
        ("j.jsonl", '{"command": "ls", "vram": 8G}\n', "line 1: .* after the key 'vram'"),
        ("j.jsonl", '{"command": "ls", "VRAM": "1G", "vram": "2G"}', "'vram' is there twice"),
        ("j.jsonl", '{"command": {"a": 1}}', "line 1: command: "),
        pytest.param("j.jsonl", '{"env": ' + "[" * 100_000, "line 1: 'env' is nested", id="deep"),
        pytest.param("j.txt", "x" * (3 << 20), "line 1: it is over 2 MiB", id="long"),
        ("j.csv", "command;a;b\nt {a} {b};0,5;1.500\n", "line 2: b '1.500' is ambiguous"),
        ("j.txt", "ls\nCUDA_VISIBLE_DEVICES=0 python t.py\n", "line 2: vramq sets CUDA_VISIBLE"),
        ("j.txt", "cd data\nls\n", "line 1: 'cd data' would not reach the other lines"),
        ("j.txt", "for s in 1 2; do\nls\ndone\n", "line 1: .* starts a block"),
        ("j.txt", "ls &\nwait\nls\n", "line 2: `wait` cannot hold back .* --after-any"),
        ("j.txt", "ls &\nwait\necho a\necho b >done\n", "line 2: `wait` cannot hold back"),
        ("j.txt", "run() {\nls\n}\n", "line 1: .* starts a block"),
        ("j.txt", "ls\npython - <<END\npass\nEND\n", "line 2: .* starts a block"),
    ],
)
def test_a_bad_file_names_its_line(name, text, message):
    with pytest.raises(InputError, match=message):
        from_file(name, text)


def test_a_comma_can_be_part_of_a_value():
    jobs = draft(["true"], param="h=[1,2],a\\,b,c")
    assert [job.params["h"] for job in jobs] == ["[1,2]", "a,b", "c"]


def commands(text, command=None, name="jobs", **given):
    return [words for words, _, _ in from_file(name, text, command, **given)]


@pytest.mark.parametrize(
    ("text", "scripts"),
    [
        ("#!/bin/bash\nset -euo pipefail\na &\nb >x 2>&1 & # last\nwait\n", ["a", "b >x 2>&1"]),
        ("wait\na &\nwait\necho 'All done'\n", ["a", "echo 'All done'"]),
        ("a & disown\nb & pids+=($!); sleep 1\nserve & ask\n", ["a", "b", "serve & ask"]),
        ("a $((1 << 2)) \"it's\" # it's\n", ["a $((1 << 2)) \"it's\" # it's"]),
        ("a '&'\nb \\&\nc &>x\n", ["a '&'", "b \\&", "c &>x"]),
        ("a \\\r\n  --b \\ \n# --c \\\n  --d\ne\n", ["a   --b   --d", "e"]),
        ("a &&\n b |\n c\n", ["a &&  b |  c"]),
        ("a \\\\\nb # \\\nc \\", ["a \\\\", "b # \\", "c"]),
        ("cd x && a\nfor i in 1; do a; done\n", ["cd x && a", "for i in 1; do a; done"]),
    ],
)
def test_lines_that_were_written_for_a_shell(text, scripts):
    assert [words[2] for words in commands(text, shell=True)] == scripts


def test_a_continued_line_needs_no_shell():
    assert commands("python t.py \\\n  --lr 1 &\nwait\n") == [["python", "t.py", "--lr", "1"]]


def test_a_dollar_before_braces_belongs_to_the_command():
    [job] = draft(["t", "out=${lr}/{lr}", "${optim.lr}"], param=["lr=0.1", "optim.lr=2"])
    assert job.spec.command == ["t", "out=${lr}/0.1", "${optim.lr}"]
    [job] = draft(['t "\\${lr}" {lr}'], param="lr=0.1", shell=True)
    assert job.spec.command[2] == 't "\\${lr}" 0.1'


@pytest.mark.parametrize("name", ["optim.lr", "batch-size", "model/depth"])
def test_names_with_dots_dashes_and_slashes(name):
    assert commands(f"{name}\n0.5\n", ["t", f"{{{name}}}"], "p.csv") == [["t", "0.5"]]
    [job] = draft([f"printf %s {{{name}}}"], param=f"{name}=a b", shell=True)
    assert subprocess.check_output(job.spec.command, env=os.environ | job.spec.env) == b"a b"


def test_a_column_that_the_command_names_is_a_parameter():
    table = "env,time,vram\nAnt-v4,10,8G\n"
    found = from_file("p.csv", table, ["t", "{env}", "{time}", "{vram}"])
    assert found == [(["t", "Ant-v4", "10", "8G"], 8192, 3)]


@pytest.mark.parametrize("cell", ["1.500,5", "1500,5", "1\xa0500,5"])
def test_a_number_with_grouped_digits_and_a_decimal_comma(cell):
    found = from_file("p.csv", f"size;vram\n{cell};{cell}M\n", ["t", "{size}"])
    assert found == [(["t", "1500.5"], 1501, 3)]


def test_a_file_can_come_from_stdin(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"command,vram\nls,1G\n")))
    [job] = draft(file="-")
    assert (job.spec.command, job.origin) == (["ls"], "stdin line 2")


def test_a_huge_binary_is_refused_without_being_read():
    with open("weights", "wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(InputError, match="weights is not text"):
        draft(file="weights")


def warnings_for(text, name="jobs", **given):
    with open(name, "w") as file:
        file.write(text)
    builder = RequestBuilder()
    jobs = builder.build(None, {"file": name, "shell": True} | given)
    return builder.warnings + pitfalls.warnings(jobs)


@pytest.mark.parametrize(
    ("text", "given", "start"),
    [
        ("a\nCUDA_VISIBLE_DEVICES=0 b\n", {}, "jobs line 2: the command sets CUDA_VISIBLE_DEVICES"),
        (
            "run > out.txt",
            {"array": "0-3"},
            "jobs line 1: 4 jobs overwrite the same file, 'out.txt'",
        ),
        ("a 2>&1 | tee log\nb >./log\n", {}, "jobs line 2: 2 jobs overwrite the same file, 'log'"),
        ("run > $HOME/out", {"array": "0-1"}, "jobs line 1: 2 jobs overwrite the same file"),
        ("run {lr:.2f}", {"param": "lr=1,2"}, "jobs line 1: {lr:.2f} is left as it is"),
        ("command\tlr\nt {lr}\t0,5\nt {lr}\t0,7", {}, "jobs line 2: lr '0,5' could be a number"),
        ("command;lr;on\nt {lr} {on};0.5;0,1\n", {}, "jobs line 2: on '0,1' could be a number"),
        ("source a.sh\n", {}, "jobs line 1: `source` does not affect"),
        ("command,vram\nt {vram},8\n", {}, "jobs line 2: '8' is not a valid vram"),
        ("command,lr\nt {lr} {note},1\n", {}, "jobs line 2: {note} is left as it is"),
        ("command,gpus\nt {gpus},1\nt {gpus},x\n", {}, "jobs line 3: 'x' is not a valid gpus"),
    ],
)
def test_what_would_go_wrong_gets_a_warning_that_names_the_line(text, given, start):
    [warning] = warnings_for(text, **given)
    assert warning.startswith(start)


@pytest.mark.parametrize(
    "line",
    [
        "run > out-{index}.txt 2>&1",
        "run >> all.txt 2>/dev/null | tee -a log",
        "run > $VRAMQ_JOB_ID.txt",
        "cd run-{index} && run > out.txt",
        "run --if 'a > b' {1..3} ${HOME}",
        "echo $CUDA_VISIBLE_DEVICES",
    ],
)
def test_sound_commands_get_no_warning(line):
    assert warnings_for(line, array="0-3") == []


@pytest.mark.parametrize(("line", "code"), [("true & true &", 0), ("exit 3 & sleep 0.1 & # c", 3)])
def test_several_background_commands_on_a_line_are_each_waited_for(line, code):
    [words] = commands(line, shell=True)
    assert subprocess.run(words).returncode == code


def test_a_script_of_several_lines_is_left_as_it_is():
    script = "a &\n# second\nb &\nwait"
    assert commands(json.dumps({"command": script}), shell=True)[0][2] == script


def test_an_option_that_the_command_names_can_itself_be_filled():
    table = "command,vram,size\necho {vram},{size}G,4\n"
    assert from_file("p.csv", table)[0][1] == 4096


def test_a_column_named_output_or_tasks_is_only_a_parameter():
    with open("jobs.csv", "w") as file:
        file.write("output,tasks,label\nmodel.pt,4,a=b\n")
    [job] = draft(["t", "{output}", "{tasks}", "{label}"], file="jobs.csv")
    assert job.spec.command == ["t", "model.pt", "4", "a=b"]
    assert (job.spec.output, job.spec.tasks, job.options.label) == (None, None, {})


def test_a_column_that_fills_nothing_is_a_parameter_unless_it_looks_like_an_option():
    with open("a.csv", "w") as file:
        file.write("id,notes,lr,extra,vram\n0,first try,1,x,8G\n1,,2,,\n")
    jobs = draft(["t", "{lr}", "--extra={extra}"], file="a.csv", vram="2G")
    assert [(job.spec.command[1:], job.shape.request.vram_mb) for job in jobs] == [
        (["1", "--extra=x"], 8192),
        (["2", "--extra="], 2048),
    ]
    assert jobs[0].params == {"id": "0", "notes": "first try", "lr": "1", "extra": "x"}
    for column, cell, fix in [
        ("prio", 4, "priority"),
        ("walltime", "1h", "time"),
        ("vram_gb", 8, "vram"),
        ("hold", 1, "--hold"),
    ]:
        with pytest.raises(InputError, match=fix):
            from_file("b.csv", f"{column},lr\n{cell},1\n", ["t", "{lr}"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_of_arguments_are_appended_to_the_command(encoding):
    data = "--a 1,2 'b c'  # first\r\n\r\n# skipped\r\n--d \\\r\n  2".encode(encoding)
    commands = [command for command, *_ in from_file("a.txt", data, ["t", "{s}"], param="s=0")]
    assert commands == [["t", "0", "--a", "1,2", "b c"], ["t", "0", "--d", "2"]]
    with pytest.raises(InputError, match=r"b\.txt.* line 2: '>' means something only to a shell"):
        from_file("b.txt", "1\n2 > out", ["t"])


@pytest.mark.parametrize(("row", "problem"), [("Total,0.3", "totals"), (",-", "only dashes")])
def test_a_spreadsheets_row_that_is_no_job_is_refused(row, problem):
    with pytest.raises(InputError, match=f"line 4: .*{problem}"):
        from_file("a.csv", f"loss,lr\ntotal,0.1\nmean,0.2\n{row}\n", ["t", "{loss}", "{lr}"])


def test_a_table_is_not_taken_for_arguments_nor_arguments_for_a_table():
    assert from_file("a.txt", "command,vram\nb,8G\n", ["t"]) == [(["b"], 8192, 3)]
    assert from_file("a.txt", '{"vram": "8G"}\n', ["t"]) == [(["t"], 8192, 3)]
    with pytest.raises(InputError, match="no column fills one"):
        from_file("a.txt", "a.yaml\nb.yaml\n", ["t"], output="{config}.log")
