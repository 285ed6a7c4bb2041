"""Every operation and route, by a job's owner, another user, an admin and nobody."""

import json

import pytest

from tests.support.machine import HOME, Person
from vramq.broker.transport import json_codec
from vramq.service import wire
from vramq.service.models import Update, WarmRequest
from vramq.service.operations import OPERATIONS
from vramq.submission.job_requests import RequestBuilder

pytestmark = pytest.mark.shared
FLOWER = True

SECRET = "s3cr3t"
EVERYONE, OWNER, ADMIN, NO_USER = {"ada", "bob", "eve"}, {"ada", "eve"}, {"eve"}, set()
# All these jobs are ada's.
FAILED, CALL, RUNNING, QUEUED, SWEPT = 1, 2, 3, 4, 5
ALL_JOBS = [FAILED, CALL, RUNNING, QUEUED, SWEPT]
SUBMIT = f"""
import os, time
os.environ["PASSWORD"] = "{SECRET}-environment"
os.mkdir("{SECRET}-folder"); os.chdir("{SECRET}-folder")
named = dict(name="{SECRET}-name", group="{SECRET}-group", model="{SECRET}-model", vram="1G")
script = '''echo {SECRET}-log; echo 0.5 {SECRET}-progress >> $VRAMQ_PROGRESS
echo '{{"{SECRET}-figure": 1}}' >> $VRAMQ_REPORT; '''
fail = "python -c 'raise ValueError(\\"{SECRET}-reason\\")'"
client.submit(["sh", "-c", script + fail], key="{SECRET}-key", label="a={SECRET}", **named).wait()
client.call("builtins:str", ["{SECRET}-result"], **named).wait()
client.submit(["sh", "-c", script + "echo > ../started; exec sleep 3000"], **named)
while not os.path.exists("../started"): time.sleep(0.05)
client.submit(["echo", "{SECRET}-argument"], gpus=2, deadline="1h", time="2h", name="{SECRET}")
client.submit(["echo", "{{p}}"], param="p={SECRET}-parameter", group="{SECRET}-sweep", begin="1d")
"""


def a_request(**options):
    [request] = RequestBuilder(is_local=False).build(
        ["true"], {"no_env": True, "cwd": "/"} | options
    )
    return request


def submission(**options):
    return wire.packed({"requests": [a_request(gpus=0, begin="1d", **options)]})


def selection(job_id):
    return {"jobs": {"ids": [str(job_id)], "owner": "ada"}}


GROUP = {"group": f"{SECRET}-group", "owner": "ada"}
WARM = WarmRequest(a_request(owner="ada", gpus=0), 1, None)
# For each operation: the arguments to try, each with who is allowed. Those get 200 unless the row
# gives the status of a refusal that comes after the check of rights.
MATRIX = {
    "submit": [
        (submission(), EVERYONE),
        (submission(owner="ada"), OWNER),
        (wire.packed({"requests": [], "request_id": "unknown", "chunks": 1}), EVERYONE, 400),
    ],
    "preview": [(submission(), EVERYONE), (submission(owner="ada"), OWNER)],
    "stage": [
        (submission() | {"request_id": "own", "chunks": 0}, EVERYONE),
        (submission(owner="ada") | {"request_id": "ada's", "chunks": 0}, OWNER),
    ],
    "admit": [({"request_id": "own", "done": 0, "chunks": 0}, EVERYONE)],
    "discard": [({"request_id": "own"}, EVERYONE)],
    "expected_start": [({"job_id": QUEUED}, EVERYONE)],
    "get": [({"job_id": id}, EVERYONE) for id in ALL_JOBS],
    "find": [({"ids": ALL_JOBS}, EVERYONE)],
    "states": [({"ids": ALL_JOBS}, EVERYONE)],
    "select": [({"jobs": {"ids": ["1-5"]}}, EVERYONE), ({"jobs": GROUP}, OWNER)],
    "in_states": [({"states": ["queued", "running", "failed", "complete"]}, EVERYONE)],
    "list_jobs": [
        ({"wanted": {}}, EVERYONE),
        ({"wanted": {"fold_sweeps": True}}, EVERYONE),
        ({"wanted": GROUP}, OWNER),
    ],
    "search": [
        ({"wanted": {}}, EVERYONE),
        ({"wanted": {"name": SECRET}}, EVERYONE),
        ({"wanted": GROUP}, OWNER),
    ],
    "timeline": [({"since": "P1D"}, EVERYONE)],
    "log_window": [({"job_id": FAILED, "attempt": 1, "rank": 0}, OWNER)],
    "details": [({"job_id": id}, EVERYONE) for id in ALL_JOBS],
    "explain": [({"job_id": id}, EVERYONE) for id in ALL_JOBS],
    "at_risk": [({}, EVERYONE)],
    "result": [({"job_id": CALL}, OWNER)],
    "pickled_result": [({"job_id": CALL, "offset": 0, "owner": "ada"}, {"ada"})],
    "upload": [({"payload": {"size": 9, "key": "k"}, "offset": 0, "data": ""}, EVERYONE)],
    "results": [(GROUP, OWNER)],
    "curves": [({"ids": [FAILED]}, OWNER)],
    "prune": [(selection(CALL), OWNER)],
    "usage": [({"since": None}, EVERYONE)],
    "ends": [({"ids": [FAILED, CALL]}, EVERYONE)],
    "watch": [({}, EVERYONE)],
    "log_parts": [({"job_id": FAILED}, OWNER)],
    "locate": [({"job_id": RUNNING, "owner": "ada"}, {"ada"})],
    "outputs": [({"job_id": RUNNING, "paths": [], "name": "a", "offset": 0}, OWNER, 400)],
    "cancel": [(selection(CALL), OWNER)],
    "retry": [(selection(RUNNING), OWNER)],
    "requeue": [(selection(CALL), OWNER)],
    "signal": [(selection(CALL) | {"name": "USR1"}, OWNER)],
    "caller": [({}, EVERYONE)],
    "hold": [(selection(SWEPT), OWNER)],
    "release": [(selection(SWEPT), OWNER)],
    "update": [(selection(SWEPT) | {"update": Update.parse({"priority": 2, "time": "1h"})}, OWNER)],
    "release_restored": [({}, EVERYONE)],
    "remove": [(selection(RUNNING), OWNER)],
    "place": [({"job_id": QUEUED, "where": "lab"}, ADMIN)],
    "queue_calls": [({"request": WARM, "calls": [], "timeout_s": None}, {"ada"})],
    "cancel_call": [({"call": "ab-1"}, EVERYONE)],
    "call_replies": [({"client": "ab", "after": "0-0", "block_s": 0}, EVERYONE)],
    "drop_replies": [({"client": "ab", "before": "0-0"}, EVERYONE)],
    "ended_calls": [({"calls": ["ab-1"]}, EVERYONE)],
    "note_awaited_pools": [({"pools": []}, EVERYONE)],
    "take_call": [({"step": "take", "call": "", "outcome": ""}, NO_USER)],
    "await_call": [({"seconds": 0}, NO_USER)],
    "is_preempted": [({}, NO_USER)],
    "now": [({}, EVERYONE)],
    "store_id": [({}, EVERYONE)],
    "hosts": [({}, EVERYONE)],
    "status": [({}, EVERYONE)],
    "overview": [({}, EVERYONE)],
    "policy": [({}, EVERYONE)],
    "setup_warnings": [({}, EVERYONE)],
    "check_redis": [({}, EVERYONE)],
    "drain": [({"where": "lab:1", "reason": None}, ADMIN)],
    "resume": [({"where": "lab"}, ADMIN)],
    "give_up": [({"host": "lab"}, ADMIN, 400)],
    "remove_host": [({"host": "lab"}, ADMIN, 400)],
    "reserve": [({"where": "lab:9", "owner": "bob", "until": 60}, ADMIN, 400)],
    "reservations": [({}, EVERYONE)],
    "unreserve": [({"id": 99}, ADMIN, 400)],
    "create_token": [({}, EVERYONE), ({"user": "ada"}, OWNER)],
    "tokens": [({}, EVERYONE)],
    "revoke_token": [(lambda lab: {"id": new_token(lab.ada)["token"]["id"]}, OWNER)],
    "belongings": [({"user": "ada"}, ADMIN)],
    "remove_user": [({"user": "gone"}, ADMIN)],
    "audit": [({}, ADMIN)],
}
ROUTES = {
    ("GET", "/v1/openapi.json"): (None, EVERYONE),
    ("GET", "/v1/jobs"): (None, EVERYONE),
    ("POST", "/v1/jobs"): ({"jobs": [{"command": "true", "owner": "ada", "begin": "1d"}]}, OWNER),
    ("GET", "/v1/jobs/{id}"): (None, EVERYONE),
    ("GET", "/v1/jobs/{id}/logs"): (None, OWNER),
    ("POST", "/v1/jobs/{id}/cancel"): (None, OWNER),
}


def new_token(person):
    return json.loads(person.request("POST", "/v1/operations/create_token")[1])


@pytest.fixture(scope="module")
def lab(lab):
    lab.ada.python(SUBMIT)
    return lab


@pytest.fixture(scope="module", params=["socket", "tls"])
def callers(request, lab):
    """Each caller by name, and the status that nobody gets."""
    people = {name: getattr(lab, name) for name in sorted(EVERYONE)}
    if request.param == "socket":
        return people, Person(lab, "nobody"), 403
    laptops = {name: person.over_tls() for name, person in people.items()}
    return laptops, Person(lab, "nobody", VRAMQ_API_CA="yes"), 401


def check(callers, method, path, body, allowed, success=200):
    people, nobody, refusal = callers
    assert nobody.request(method, path, body())[0] == refusal
    for name, person in people.items():
        status, text = person.request(method, path, body())
        assert status == (success if name in allowed else 403), (name, text)
        assert name in OWNER or SECRET not in text


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation(lab, callers, name):
    for arguments, *expected in MATRIX[name]:

        def body(arguments=arguments):
            return json_codec.encode(arguments(lab) if callable(arguments) else arguments)

        check(callers, "POST", f"/v1/operations/{name}", body, *expected)


def test_each_plain_route(lab, callers):
    paths = json.loads(lab.ada.request("GET", "/v1/openapi.json")[1])["paths"]
    routes = [(method.upper(), path) for path in paths for method in paths[path]]
    for method, path in (route for route in routes if "/operations/" not in route[1]):
        body, allowed = ROUTES[method, path]
        text = body and json.dumps(body)
        check(callers, method, path.format(id=FAILED), lambda text=text: text, allowed)


def test_the_owner_and_the_admins_do_get_the_secrets(lab):
    for person in (lab.ada, lab.eve):
        assert person.json("show", FAILED)["reason"].endswith(f"{SECRET}-reason")
        assert person.run("logs", RUNNING).stdout == f"{SECRET}-log\n"


def test_no_command_shows_another_user_a_secret_or_confirms_a_guess(lab):
    listed = {job["id"]: job for job in lab.bob.json("ls", "--all")}
    assert (listed[RUNNING]["owner"], listed[RUNNING]["state"]) == ("ada", "running")
    assert (listed[RUNNING]["vram_mb"], listed[RUNNING]["name"]) == (1024, "(private)")
    commands = ["ls", "top", "doctor", f"show {RUNNING}", f"why {QUEUED}", f"wait {FAILED}"]
    said = lab.bob.sh("".join(f"vramq {words} 2>&1 || :; " for words in commands))
    assert "Job 1 ((private)) failed" in said
    assert SECRET not in said + json.dumps(listed)
    assert lab.bob.json("ls", "--name", SECRET) == []
    assert "belongs to 'ada'" in lab.bob.run("logs", RUNNING, status=2).stderr


def test_no_file_and_no_job_of_their_own_shows_another_user_a_secret(lab):
    files = [path for top in (HOME, "/run/vramq") for path in lab.path(top).rglob("*")]
    inside = [str(path).removeprefix(str(lab.path(""))) for path in files if path.is_file()]
    assert any(SECRET.encode() in lab.path(path).read_bytes() for path in inside)
    lab.bob.file("names").write_text("\n".join(inside))
    script = "env; xargs -d '\\n' cat < names 2>&1 || :; cat /proc/*/environ 2>&1 || :"
    password = lab.path(f"{HOME}/secrets/redis").read_text()
    for said in (lab.bob.sh(script), lab.bob.output(script)):
        assert "Permission denied" in said
        assert SECRET not in said
        assert password not in said


def test_the_pages_take_a_token_and_show_each_person_only_their_own(lab):
    address = lab.root.json("status")["flower_url"].partition("@")[2]
    assert lab.bob.json("status")["flower_url"] == f"http://{address}"

    def fetch(token, path, *flags):
        curl = ["curl", "-s", "--noproxy", "*", "-w", "%{http_code}", "-u", f"me:{token}", *flags]
        text = lab.cy.execute(*curl, f"http://{address}{path}").stdout
        return int(text[-3:]), SECRET in text

    ada, bob = (new_token(person)["text"] for person in (lab.ada, lab.bob))
    table = "/tasks/datatable?draw=1&start=0&length=99&order[0][column]=0&columns[0][data]=name"
    public = ["/gpus", "/jobs", "/jobs?q=s3c", f"/jobs?q={RUNNING}", f"/job/{RUNNING}"]
    public += [f"/job/{QUEUED}", table, f"{table}&search[value]={RUNNING}", f"/task/{RUNNING}"]
    for path in (*public, "/api/tasks", "/api/task/types"):
        assert (fetch(ada, path, "-gL"), fetch(bob, path, "-gL")) == ((200, True), (200, False))
        assert fetch("wrong", path, "-g") == (401, False)
    group = f"?owner=ada&group={SECRET}-group"
    for path in (
        f"/job/{FAILED}/log",
        f"/job/{FAILED}/lines",
        f"/sweep{group}",
        f"/sweep.csv{group}",
    ):
        assert (fetch(ada, path), fetch(bob, path)) == ((200, True), (403, False))
    assert fetch(bob, f"/api/vramq/dependents?job={RUNNING}") == (403, False)
    assert fetch(bob, f"/api/task/info/{RUNNING}") == (404, False)
    for path in (f"/api/task/revoke/{RUNNING}", f"/api/vramq/group/cancel{group}"):
        assert fetch(bob, path, "-XPOST") == (403, False)
    for path in ("/metrics", "/api/vramq/workers", "/timeline", "/tasks"):
        assert fetch(bob, path) == (200, False)

    eve = new_token(lab.eve)["text"]
    for path in ("/workers", "/broker", "/api/workers", "/api/queues/length", "/?json=1"):
        assert (fetch(eve, path)[0], fetch(ada, path)[0]) == (200, 403)
    for path in ("/api/worker/shutdown/cpu@lab", "/api/task/send-task/vramq.monitor"):
        assert fetch(ada, path, "-XPOST")[0] == 403


def test_no_id_reaches_another_persons_warm_call(lab):
    lab.ada.file("slow.py").write_text(
        "import os, time, vramq\n@vramq.warm(setup=int)\ndef wait(_):\n"
        "    print(file=open('called', 'w'), flush=True)\n"
        "    while not os.path.exists('go'): time.sleep(0.05)\n    return 'mine'"
    )
    code = """import vramq; call = vramq.Client().call("slow:wait", vram="1G", idle=0.1)
print(call._id, flush=True); print(call.result())"""
    caller = lab.ada.spawn("python", "-c", code)
    call = caller.stdout.readline().strip()
    lab.ada.await_file("called")
    [process] = [job for job in lab.eve.json("ls") if job["name"] == "wait (warm)"]
    with lab.store() as store:
        token = store.jobs.get(process["id"]).attempts[0].members[0].token
    for id in (call, f"{lab.ada.uid:08x}{call}"):
        assert (
            lab.bob.request("POST", "/v1/operations/cancel_call", json.dumps({"call": id}))[0]
            == 200
        )
    forged = json.dumps({"step": "take", "call": call, "outcome": '{"result": "forged"}'})
    as_process = {"Vramq-Member": token}
    assert lab.bob.request("POST", "/v1/operations/take_call", forged, **as_process)[0] == 403
    lab.ada.file("go").touch()
    assert caller.communicate()[0] == "mine\n"


def test_a_token_is_stored_hashed_and_ends_with_its_revocation_or_its_account(lab):
    laptop = lab.cy.over_tls()
    assert (
        laptop.output("id -un; env | grep -c ^VRAMQ_API_TOKEN || :", "--cwd", "/home/cy")
        == "cy\n0\n"
    )
    stored = b"".join(path.read_bytes() for path in lab.path(HOME).glob("redis/*/*"))
    assert laptop.token.rpartition("_")[2].encode() not in stored
    [listed] = lab.cy.json("token", "ls")
    lab.cy.run("token", "revoke", listed["id"])
    assert "wrong or revoked" in laptop.run("ls", status=1).stderr

    laptop = lab.cy.over_tls()
    lab.root.sh("usermod --uid 58020 cy")
    assert laptop.request("GET", "/v1/jobs")[0] == 401
