"""--json on the commands that act, as a script meets it."""

import json

import pytest

pytestmark = pytest.mark.slow


def error_of(done):
    return json.loads(done.stderr.splitlines()[-1])


def test_a_script_submits_changes_and_awaits_jobs(lab):
    words = ["submit", "--json", "--hold", "--array", "0-1", "--", "sh", "-c", "exit {index}"]
    first, second = ids = json.loads(lab.run(*words).stdout)["ids"]
    assert lab.json("update", *ids, "--priority", 2) == {"ids": ids, "refused": {}}
    late = lab.run("wait", *ids, "--timeout", "0.1s", "--json", status=124)
    assert (late.stdout, error_of(late)["kind"]) == ("", "Error")
    assert lab.json("release", *ids)["ids"] == ids

    ended = json.loads(lab.run("wait", *ids, "--json", status=1).stdout)
    assert ended == [job for job in lab.json("ls", "--all") if job["id"] in ids]
    assert [job["state"] for job in ended] == ["complete", "failed"]
    assert lab.json("show", *ids) == [lab.json("show", first), lab.json("show", second)]
    assert lab.json("show", f"{first}-{first}") == [lab.json("show", first)]
    refused = json.loads(lab.run("hold", first, "--json", status=1).stdout)
    assert (refused["ids"], [*refused["refused"]]) == ([], [str(first)])
    batch = lab.run("sbatch", "--json", "--wrap", "true").stdout
    assert json.loads(batch) == {"ids": [second + 1]}


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("cancel --json 999999", "UnknownJobError"),
        ("cancel --typo --json", "InputError"),
        ("submit --vram lots --json -- true", "InputError"),
        ("sbatch --json missing.sh", "InputError"),
        ("sbatch --json --typo", "InputError"),
        ("show 999999 --json", "UnknownJobError"),
    ],
)
def test_an_error_is_json_too(lab, words, kind):
    done = lab.run(*words.split(), status=2)
    assert (done.stdout, json.loads(done.stderr)["kind"]) == ("", kind)


def test_the_flag_of_a_jobs_command_is_not_ours(lab):
    assert lab.run("submit", "--vram", "lots", "true", "--json", status=2).stderr.startswith(
        "Error: "
    )


def test_an_admins_script(site, tmp_path):
    assert site.json("up", "--fake-gpus", "1x8G", "--no-flower")["host"] == "lab"
    assert site.json("drain", "lab:0") == {"host": "lab", "gpu": 0, "idle": True, "released": False}
    assert site.json("resume", "lab")["gpu"] is None
    kept = site.json("reserve", "lab", "--for", "ada", "--until", "1h")
    assert site.json("reservations") == [kept]
    assert site.json("unreserve", kept["id"]) == {"id": kept["id"]}
    token = site.json("token", "create")
    assert site.json("token", "revoke", token["id"]) == {"id": token["id"]}
    assert site.json("backup", tmp_path / "backup")["jobs"] == 0
    assert "ExecStart=" in "".join(site.json("service")["units"].values())
    assert site.json("down") == {"was_running": True, "running_jobs": 0}
    assert site.json("rotate") == {"rotated": False}
    assert site.json("restore", tmp_path / "backup")["jobs"] == 0
