"""Shell scripts that run alike on Slurm and on vramq, and what each of the two should print.

In cases.sh, answers.txt and differences.txt, a line `### NAME` starts the part for one case.
"""

import getpass
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Case:
    name: str
    script: str

    def run(self, folder, env, prefix=()):
        """Returns the script's stdout. Its stderr passes through, since the wording is our own."""
        done = subprocess.run(
            [*prefix, "env", "-C", folder, "bash", "-c", self.script],
            env=env | {"LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=90,
        )
        return _normalised(done.stdout, folder)


def cases():
    start, scripts = _parts("cases.sh")
    return [Case(name, start + script) for name, script in scripts.items()]


def answers():
    """What Slurm printed, by the name of the case."""
    return _parts("answers.txt")[1]


def write_answers(version, answers):
    start = f"`make compare-slurm` wrote this file from the output of {version}.\n"
    parts = [f"\n### {c.name}\n{answers[c.name]}" for c in cases() if c.name in answers]
    (FOLDER / "answers.txt").write_text(start + "".join(parts))


def expected(name):
    """What vramq should print: Slurm's answer, with the known differences applied to it."""
    answer = "\n" + answers()[name]
    changes = _parts("differences.txt")[1].get(name, "")
    for reason, *sides in re.findall(r"((?:^#.*\n)*)((?:^<.*\n)+)((?:^>.*\n)*)", changes, re.M):
        slurms, ours = ("\n" + re.sub(r"(?m)^[<>] ?", "", side) for side in sides)
        assert reason, f"a difference in {name} gives no reason"
        assert answer.count(slurms) == 1, f"Slurm's answer to {name} must have this once:{slurms}"
        answer = answer.replace(slurms, ours)
    return answer[1:]


def _parts(file):
    """Returns the text before the first case, and the text of each case by its name."""
    start, *rest = re.split(r"\n### (\S+)\n", (FOLDER / file).read_text())
    parts = dict(zip(rest[::2], rest[1::2], strict=True))
    assert 2 * len(parts) == len(rest), f"two cases in {file} have the same name"
    return start, parts


def _normalised(output, folder):
    output = output.replace(str(folder), "FOLDER")
    output = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "ME", output)
    output = re.sub(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "DATE", output)
    output = re.sub(r"(?m)^[A-Z]\w\w [A-Z]\w\w [ \d]\d \d\d:\d\d:\d\d \d{4}$", "DATE", output)
    return "".join(f"{line.rstrip()}\n" for line in output.splitlines())
