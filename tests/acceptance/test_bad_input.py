"""Each mistake gets one line with its fix, and queues nothing."""

import shlex

import pytest

from vramq import cli


@pytest.fixture
def command(lab, monkeypatch, capsys):
    """Runs `vramq` in this process, and returns its exit status and what it wrote."""
    for name, value in lab.variables.items():
        monkeypatch.setenv(name, value)

    def run(line):
        with pytest.raises(SystemExit) as exit:
            cli.main(shlex.split(line))
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("submit --vram 8 true", "Add a unit: 8G or 8M"),
        ("submit --vram lots true", "Write it like 8G"),
        ("submit --vram 25G true", "the largest has 24.0 GiB"),
        ("submit --gpus 3 true", "the most is 2"),
        ("submit --gpus -1 true", "from 0 to 64"),
        ("submit --gpus 0 --vram 1G true", "Drop --vram"),
        ("submit --time 90 true", "Add a unit: 90s, 90m or 90h"),
        ("submit --time 0s true", "Leave it out for no limit"),
        ("submit --priority 9 true", "5 is the most urgent"),
        ("submit --priority high true", "from 1 to 5"),
        ("submit --cpus nan true", "Give a number"),
        ("submit --cpus 9999 true", "Ask for fewer"),
        ("submit --mem 999T true", "Ask for less"),
        ("submit --begin tomorrow true", "Give a delay like 2h"),
        ("submit --cwd /no/such true", "'/no/such' is not a folder"),
        ("submit --env NAME true", "KEY=VALUE"),
        ("submit --env CUDA_VISIBLE_DEVICES=1 true", "vramq sets CUDA_VISIBLE_DEVICES"),
        ("submit --require zone=west true", "No host offers zone=west"),
        ("submit --force --require k=\udcff true", "unprintable"),
        ("submit --gres=gpu:1 true", "Use --gpus"),
        ("submit -o out.txt true", "Use --output"),
        ("submit --vram", "See `vramq submit --help`"),
        ("submit --cwd /etc profile", "Put ./ or its interpreter"),
        ("squeue", "Use `vramq ls`"),
        ("worker --fake-gpus 2", "like 2x24G"),
        ("service wroker", "Did you mean worker"),
        ("submit --gpu-type A100 true", "Use one of: Simulated 24G"),
        ("submit --host elsewhere true", "Use one of: lab"),
        ("submit --on-lost reqeue true", "Did you mean requeue"),
        ("submit --name '\x1b[2J' true", "printable characters"),
        ("submit --varm 8G true", "--vram"),
        ("submit", "There is no command"),
        ("submit 'python train.py'", "Drop the quotes"),
        ("submit A=1 python train.py", "put --env before it"),
        ("submit --shell echo 'a  b'", "takes one string"),
        ("submit --begin 18:00:00 true", "Add the date"),
        ("submit status", "Did you mean `vramq status`"),
        ("sumbit true", "Did you mean submit"),
        ("show 999999", "There is no job 999999"),
        ("logs abc", "Write it like 7"),
        ("wait 1-99999999999", "There is no job"),
        ("cancel 8-5", "is not a job id"),
        ("cancel", "Say which jobs"),
        ("cancel --group none", "has no group 'none'"),
        ("update 1 --priority 0", "from 1 to 5"),
        ("ls --state runing", "Did you mean running"),
        ("ls --url localhost", "must start with redis://"),
        ("ls --url redis://localhost:port", "is not a Redis URL"),
        ("up --fake-gpus 2x", "like 2x24G"),
        ("up --strategy tight", "Use one of: auto"),
        ("up --listen 6380", "HOST:PORT"),
        ("worker --fake-gpus 2x24G --devices 5", "Use any of: 0, 1"),
    ],
)
def test_bad_input(lab, command, line, message):
    before = lab.store.jobs.last_id()
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err
    assert err.removesuffix("\n").isprintable()
    assert lab.store.jobs.last_id() == before


def test_a_redis_that_is_down_is_named_without_its_password(command, tmp_path):
    status, _, err = command(f"--url unix://:hunter2@{tmp_path}/none submit true")
    assert (status, err.count("\n")) == (1, 1)
    assert "Start that Redis" in err
    assert "hunter2" not in err


def test_a_wrong_password(command, new_redis):
    server = new_redis("--requirepass", "right")
    status, _, err = command(f"ls --url {server.url.replace('//', '//:wrong@', 1)}")
    assert (status, "refused the login" in err) == (1, True)


def test_looking_starts_nothing(site):
    assert "`vramq up`" in site.run("ls", status=1).stderr
    assert not site.home.daemon_pid("redis")


def test_force_queues_what_no_card_holds(command):
    _, job_id, _ = command("submit --vram 80G --force --parsable true")
    assert "queued" in command(f"show {job_id}")[1]


def test_markup_and_escapes_stay_text(lab, command, monkeypatch):
    script = r"printf '0.5 \033[2J[red]x\n' >> $VRAMQ_PROGRESS"
    lab.submit("sh", "-c", script, name="[bold]a[/b] :x:").wait(60)
    for terminal in (False, True):
        monkeypatch.setattr("sys.stdout.isatty", lambda terminal=terminal: terminal)
        monkeypatch.setenv("COLUMNS", "200")
        out = command("ls")[1]
        assert "[bold]a[/b] :x:" in out
        assert r"\x1b[2J[red]x" in out


def test_long_names_do_not_crowd_out_the_rest_of_a_narrow_table(lab, command, monkeypatch):
    script = "echo 0.996 >> $VRAMQ_PROGRESS; exit 3"
    info = lab.submit("sh", "-c", script, name="resnet50-" * 9, owner="christopher" * 3).wait(60)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "unknown")
    lines = command(f"ls --owner {info.owner}")[1].splitlines()
    assert max(map(len, lines)) <= 80
    assert {str(info.id), "failed", "lab:0*", "99%", "exited"} <= set(lines[1].split())


def test_options_that_would_be_ignored_get_a_warning(command, tmp_path):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:2\n")
    assert "#SBATCH lines" in command(f"submit --dry-run sh {tmp_path}/job.sh")[2]
    assert "Put it first" in command("submit --dry-run true --vram 8G")[2]
    assert "--notify comes after" in command("submit --dry-run true --notify=x")[2]
    assert command("submit --dry-run --vram 1G true --vram 8G")[2] == ""
