"""`top`, `wait`'s bars, `usage`, completion, and how commands behave on a terminal or in a pipe."""

import csv
import io
import os
import re
import shutil
import subprocess
import termios

import pytest

from tests.support.processes import until
from tests.support.terminal import Terminal

CLIMBING = """import time, vramq
for step in range(1, 9999):
    vramq.progress(min(step / 1000, 0.99), "[red]climbing")
    time.sleep(0.2)
"""


def test_top_follows_the_cluster_and_gives_the_terminal_back(lab):
    terminal = Terminal(lab, "top")
    terminal.shows("0 running, 0 queued")
    before = termios.tcgetattr(terminal.master)
    running = lab.python(CLIMBING, gpus=2, vram="18G", name="wide" * 20)
    terminal.shows("[red]climb")
    waiting = lab.submit("true", vram="8G")
    until(lambda: re.search(rf"{waiting.id} .*lab gpu0 has 6.0 GiB", terminal.screen()))
    until(lambda: re.search(rf"lab:1 +█{{18}}·{{6}} +6.0G +- +{running.id}", terminal.screen()))
    terminal.type("q")
    assert terminal.status() == 0
    assert termios.tcgetattr(terminal.master)[3] == before[3] | termios.ECHO | termios.ICANON

    piped = lab.run("top").stdout
    assert f"18.0 booked by job {running.id}" in piped
    assert "\x1b" not in piped


def test_gpus_and_top_say_for_whom_a_card_is_reserved(lab):
    periods = {"lab:0": ["--until", "2030-01-31T18:00Z"]}
    periods["lab:1"] = ["--begin", "2030-01-01T09:00Z", "--until", "2030-01-02T09:00Z"]
    kept = [lab.json("reserve", card, "--for", "ada", *times) for card, times in periods.items()]
    try:
        cards = lab.json("gpus")
        assert [card["reserved"] for card in cards] == [True, False]
        assert [card["reservations"] for card in cards] == [
            [{name: each[name] for name in ("id", "owner", "begin", "until")}] for each in kept
        ]
        for command in ("gpus", "top"):
            terminal = Terminal(lab, command, env={"TZ": "JST-9"})
            terminal.shows("lab:0 is reserved for ada until 2030-02-01 03:00")
            terminal.shows("lab:1 is reserved for ada from 2030-01-01 18:00 until 2030-01-02 18:00")
            assert re.search(r"lab:0 .*G .* reserved\nlab:1 .* reserved later\n", terminal.screen())
        terminal.type("q")
        assert terminal.status() == 0
    finally:
        for each in kept:
            lab.run("unreserve", each["id"])


def test_wait_draws_a_bar_with_an_eta_and_ctrl_c_leaves_the_job(lab):
    job = lab.python(CLIMBING)
    terminal = Terminal(lab, "wait", job.id, env={"NO_COLOR": "1"})
    until(lambda: re.search(r"running .*·{10} +\d% \d+[ms]", terminal.screen()))
    terminal.type("\x03")
    assert terminal.status() == 130
    assert f"Job {job.id} goes on" in terminal.screen()
    assert not re.search(r"\x1b\[[0-9;]*m", terminal.text)
    assert job.info().state == "running"


def test_a_sweep_is_one_bar_with_an_eta(lab):
    lab.python(CLIMBING, array="1-2", group="climb")
    terminal = Terminal(lab, "wait", "--group", "climb")
    until(lambda: re.fullmatch(r"climb [█·]{20} +\d+% ETA \w+  2 running", terminal.screen()))
    terminal.type("\x03")
    assert terminal.status() == 130
    assert "The jobs go on" in terminal.screen()


def test_jobs_that_resume_give_their_sweep_no_eta(lab, gate):
    script = f"until [ -e {gate} ]; do sleep 0.05; done; echo 0.4 >> $VRAMQ_PROGRESS; sleep 600"
    lab.submit("sh", "-c", script, array="1-2", group="resumed")
    terminal = Terminal(lab, "wait", "--group", "resumed")
    terminal.shows("2 running")
    gate.touch()
    terminal.shows("40%")
    terminal.type("\x03")
    assert (terminal.status(), "ETA" in terminal.text) == (130, False)


@pytest.mark.slow
def test_users_text_stays_text_on_a_terminal_and_whole_in_a_pipe(lab):
    text = "a\x1b]0;title\x07\x9b2J\rb"
    code = """import sys, vramq
text = sys.argv[1]
vramq.report({text: text, "list": [text]}); vramq.progress(0.5, text); raise ValueError(text)"""
    options = {"param": {"p": [text]}, "group": "escapes", "env": {"TEXT": text}}
    [job] = lab.python(code, "{p}", **options)
    assert job.wait(60).state == "failed"
    held = lab.submit("echo", text, hold=True)
    commands = f"""results escapes --csv; results escapes; results escapes --json; usage --csv
        ls --group escapes; show {job.id}; show {held.id}; why {job.id}; wait {job.id}
        slurm scontrol show job {held.id}; slurm squeue -O command,reason"""
    for words in map(str.split, re.split("[;\n]", commands)):
        terminal = Terminal(lab, *words, env={"NO_COLOR": "1"})
        assert terminal.status() == (words[0] == "wait"), terminal.text
        assert not re.search("\x1b]|\x07|\x9b|\rb", terminal.text), words
    piped = lab.run("results", "escapes", "--csv", text=False).stdout.decode()
    [row] = csv.DictReader(io.StringIO(piped, newline=""))
    assert row["p"] == text


def test_ctrl_c_on_follow_leaves_the_job(lab):
    terminal = Terminal(lab, "submit", "--follow", "--shell", "echo begun$?; sleep 600")
    terminal.shows("begun0")
    terminal.type("\x03")
    assert terminal.status() == 130
    assert "goes on" in terminal.screen()
    assert "Traceback" not in terminal.text


@pytest.mark.slow
def test_tables_fit_eighty_columns(lab):
    code = "import vramq; vramq.report(**{f'figure_number_{n}': n + 0.5 for n in range(9)})"
    long = {"name": "名前" * 40, "owner": "o" * 60, "group": "wide"}
    lab.client.wait(lab.python(code, param={"text": ["x" * 120]}, **long), 60)
    for words in ("ls", "gpus", "workers", "usage", f"results wide --owner {long['owner']}"):
        terminal = Terminal(lab, *words.split())
        assert terminal.status() == 0
        lines = re.sub(r"\x1b\[[0-9;]*m", "", terminal.text).splitlines()
        assert max(map(len, lines)) <= 80, words
    assert {f"{n}.5" for n in range(9)} <= set(terminal.text.split())


def test_ls_filters_by_name(lab):
    names = ["ResNet-50", "resnet[1]", "vit"]
    jobs = [lab.submit("true", name=name, begin="1h") for name in names]
    for pattern, found in {"resnet": names[:2], "*-??": names[:1], "t[1": names[1:2]}.items():
        assert [j["name"] for j in lab.json("ls", "--name", pattern, "--state", "queued")] == found
    assert str(jobs[2].id) in lab.run("ls", "--name", "vit").stdout


def test_usage_counts_a_shared_card_by_its_share(lab):
    job = lab.submit("sleep", 0.2, vram="6G", owner="ada")
    info = job.wait(60)
    hours = (info.finished_at - info.started_at).total_seconds() / 3600
    [ada] = [row for row in lab.json("usage", "--since", "1h") if row["owner"] == "ada"]
    assert (ada["jobs"], ada["used_share"]) == (1, None)
    assert (ada["gpu_hours"], ada["booked_gib_hours"]) == pytest.approx((hours / 4, 6 * hours))
    assert lab.json("usage", "--since", "2999-01-01") == []
    assert "an age like 7d" in lab.run("usage", "--since", "7", status=2).stderr


@pytest.mark.parametrize("words", ["ls --all --json", "top", "logs last", "completion bash", "-h"])
def test_a_closed_pipe_ends_a_command_quietly(lab, words):
    lab.submit("echo", "hi").wait(60)
    reading, writing = os.pipe()
    os.close(reading)
    process = lab.spawn(*words.split(), stdout=writing)
    os.close(writing)
    assert (process.wait(60), process.log.read_text()) == (141, "")


_ASKING = {
    "bash": """eval "$(vramq completion bash)"
        COMP_WORDS=($1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        "_${COMP_WORDS[0]}_completion" "${COMP_WORDS[0]}"; echo "${COMPREPLY[@]}" """,
    "fish": "vramq completion fish | source; complete -C $argv[2] | cut -f1",
}


@pytest.mark.parametrize("shell", _ASKING)
@pytest.mark.slow
def test_tab_completes(lab, shell):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    lab.submit("true", group="tabbed", begin="1h")
    lab.submit("true", group="tab$(false)", begin="1h")
    cases = {
        "vramq resu": ["results", "resume"],
        "submit --vr": ["--vram"],
        "vramq wait --group tab": ["tabbed"],
        "vramq drain l": ["lab"],
        "submit -- vram": ["vramq"],
        "vramq nonsense x": [],
    }
    for typed, offered in cases.items():
        command = [shell, "-c", _ASKING[shell], "-", typed]
        done = subprocess.run(command, env=os.environ | lab.variables, capture_output=True)
        assert (done.stdout.decode().split(), done.stderr) == (offered, b""), typed


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_takes_the_completion(lab):
    script = 'autoload compinit; compinit -uD; eval "$(vramq completion zsh)"; echo $_comps[submit]'
    assert subprocess.check_output(["zsh", "-fc", script], text=True) == "_submit_completion\n"
