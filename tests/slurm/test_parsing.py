"""Slurm's rules for directives, flags and values, with no queue."""

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vramq.broker.errors import InputError
from vramq.slurm import allocation, directives, job_flags, layout, values


def flags_of(*lines):
    return directives.parse("\n".join(["#!/bin/sh", *lines])).flags


def parsed(line):
    return job_flags.merged(job_flags.SBATCH.parse_all(line.split()))


def test_directives_start_in_column_one_and_stop_at_the_first_command():
    assert flags_of(
        "",
        "# a comment",
        "#SBATCH -Jfirst -N1  # two options",
        "#SBATCH\t--job 'a b'",
        '#SBATCH --comment="try #2" -o $HOME/out#1',
        "#SBATCH --mem-per-cpu 1G --exclusive --tasks=2",
        "#SBATCH --mem=2G",
        "##SBATCH -t 1",
        "# SBATCH -t 2",
        "  #SBATCH -t 3",
        "true",
        "#SBATCH -t 4",
    ) == {
        "job-name": "a b",
        "nodes": "1",
        "comment": "try #2",
        "output": "$HOME/out",
        "exclusive": "",
        "ntasks-per-node": "2",
        "mem": "2G",
    }


@pytest.mark.parametrize(
    "data", [b"\xef\xbb\xbf#!/bin/sh\n#SBATCH -t 5\nls\n", b"#!/bin/sh\r\n#SBATCH -t 5\r\nls\r\n"]
)
def test_a_script_from_windows_is_the_same_script(tmp_path, data):
    (tmp_path / "job").write_bytes(data)
    assert directives.read(str(tmp_path / "job")) == directives.parse(
        "#!/bin/sh\n#SBATCH -t 5\nls\n"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("echo hi", "first line #!"),
        ("#\0!\0", "Save it as UTF-8"),
        ("#!/bin/sh\n#SBATCH --colour=red", "line 2 of the script: unrecognized option '--colour'"),
        ("#!/bin/sh\n#SBATCH --gp=1", "not a unique prefix"),
        ("#!/bin/sh\n#SBATCH -J my job", "'job' is not an option"),
        ("#!/bin/sh\n#SBATCH -J 'open", "quote is not closed"),
        ("#!/bin/sh\n#SBATCH --time", "requires argument"),
        ("#!/bin/sh\n#SBATCH hetjob", "heterogeneous job is not supported"),
        ("#!/bin/sh\n#VRAMQ --vram=8", "line 2 of the script: vram: '8' is ambiguous"),
    ],
)
def test_a_wrong_script_is_refused_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        directives.parse(text)


def test_words_after_the_script_are_its_arguments():
    words = ["--nice", "-t5", "job.sh", "--exclusive", "-t", "6"]
    assert job_flags.SBATCH.parse(words) == ({"nice": "", "time": "5"}, words[2:])


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("30", 30), ("0:20", 1), ("1:30:00", 90), ("2-1", 2940), ("1-0:10", 1450), ("0-0:0:61", 2)],
)
def test_time_limits(text, minutes):
    assert values.parse_limit(text) == 60 * minutes


def test_other_values():
    assert [values.parse_limit(text) for text in ("0", "UNLIMITED")] == [None, None]
    sizes = [values.parse_memory("mem", text) for text in ("100", "1g", "2GB", "1500K")]
    assert sizes == [100, 1024, 2048, 2]
    assert [values.format_memory(mib) for mib in (1500, 2048, 0)] == ["1500M", "2G", "0"]
    durations = [values.format_duration(s, is_short=True) for s in (2700, 3600, 129600)]
    assert durations == ["45:00", "1:00:00", "1-12:00:00"]
    assert values.parse_hosts("gpu[08-10],r[1,3]n[1-2]") == [
        *("gpu08", "gpu09", "gpu10", "r1n1", "r1n2", "r3n1", "r3n2")
    ]
    now = datetime(2030, 1, 31, 17)
    times = ("16:00", "6:30pm", "now+2hours", "tomorrow", "2030-03-01T08:00")
    found = [f"{values.parse_time('begin', t, now, is_ahead=True):%d %H:%M}" for t in times]
    assert found == ["01 16:00", "31 18:30", "31 19:00", "01 00:00", "01 08:00"]


@given(st.text("0123456789-:[],+ gnowT/_%", max_size=14))
def test_a_value_is_read_or_refused_with_a_message(text):
    readers = [
        values.parse_limit,
        values.parse_hosts,
        lambda text: values.parse_memory("mem", text),
        lambda text: values.parse_time("begin", text, datetime(2030, 1, 1), is_ahead=True),
        lambda text: layout.of_job({"nodes": text}),
        lambda text: layout.of_job({"gres": f"gpu:{text}"}),
    ]
    refusals = []
    for read in readers:
        try:
            read(text)
        except InputError as error:
            refusals.append(str(error))
    assert all(message.endswith(".") for message in refusals)


@pytest.mark.parametrize(
    ("line", "tasks", "gpus", "cpus"),
    [
        ("", [1], 0, 1),
        ("--gres=gpu", [1], 1, 1),
        ("--gres=gpu:a100 -c 4 -n 2", [2], 1, 8),
        ("--gres=gpu:2080ti:2 --cpus-per-gpu=3", [1], 2, 6),
        ("-N 2-4 -G 4", [1, 1], 2, 1),
        ("-N 2 -n 5 --gpus-per-task=1", [3, 2], 3, 3),
        ("-n 8 --tasks-per-node=4 --gpus-per-node=v100:4", [4, 4], 4, 4),
        ("--gpus=4 --gpus-per-task=2", [2], 4, 2),
        ("--gpus=2 --ntasks-per-gpu=2", [4], 2, 4),
        ("-G 8 --gpus-per-node=4", [1, 1], 4, 1),
        ("-n 8 -O", [8], 0, 1),
        ("-w a,b", [1, 1], 0, 1),
    ],
)
def test_layouts(line, tasks, gpus, cpus):
    assert layout.of_job(parsed(line))[:3] == (tasks, gpus, cpus)


def test_file_names():
    variables = {"SLURM_JOB_ID": "14", "SLURM_JOB_NAME": "a%j", "SLURM_JOB_USER": "ada"}
    task = variables | {"SLURM_ARRAY_JOB_ID": "12", "SLURM_ARRAY_TASK_ID": "2"}
    assert allocation.file_name("%x/%u-%A_%3a-%J-%t%%%z", task) == "a%j/ada-12_002-14-0%%z"
    assert allocation.file_name("%A.%s", variables) == "14.batch"


def test_export():
    env = {"A": "1", "B": "2", "HOME": "/h"}
    assert values.split_exports("ALL,B=3", env) == (env, {"B": "3"})
    assert values.split_exports("A,C='x,y'", env) == ({"A": "1", "HOME": "/h"}, {"C": "x,y"})
    assert values.split_exports("NONE", env) == ({"HOME": "/h"}, {})


def test_gpus_on_the_command_line_replace_those_of_the_directives():
    assert job_flags.overridden(parsed("--gres=gpu:1 -t 5"), parsed("-G 2")) == parsed("-t 5 -G 2")
    with pytest.raises(InputError, match="disagree"):
        layout.of_job(parsed("--gres=gpu:1 -G 2"))
