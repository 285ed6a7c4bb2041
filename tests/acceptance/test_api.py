"""The HTTP API's own rules: its plain routes, its limits, and its schema."""

import contextlib
import http.client
import json
import socket

import jsonschema
import pytest

import vramq
from tests.support.processes import kill, until
from vramq.api import callers
from vramq.service.operations import OPERATIONS


def connect(lab):
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(str(lab.home.api_socket))
    return connection


def request(lab, method, path, body=None, **headers):
    with contextlib.closing(connect(lab)) as connection:
        with contextlib.suppress(ConnectionError):
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, text, headers)
        answer = connection.getresponse()
        is_json = answer.headers["Content-Type"] == "application/json"
        return answer.status, json.load(answer) if is_json else answer.read()


def submit(lab, *command, headers=(), **options):
    body = {"jobs": [{"command": command, "cwd": str(lab.folder), "vram": "1G"} | options]}
    status, answer = request(lab, "POST", "/v1/jobs", body, **dict(headers))
    assert status == 200, answer
    return answer["ids"][0]


def test_a_job_is_submitted_shown_followed_and_cancelled(lab):
    assert lab.json("status")["api_url"] == lab.home.api_url
    job = submit(lab, "sh", "-c", r'printf "\377$A$VRAMQ_HOME"; exit 3', env={"A": "é"})
    assert request(lab, "GET", f"/v1/jobs/{job}/logs?follow=1") == (200, b"\xff" + "é".encode())
    assert request(lab, "GET", f"/v1/jobs/{job}") == (200, lab.json("show", job))
    status, answer = request(lab, "GET", f"/v1/jobs/{job}/logs?attempt=2")
    assert (status, "has no attempt 2" in answer["error"]) == (400, True)
    waiting = submit(lab, "true", begin="1h")
    for _ in range(2):
        status, answer = request(lab, "POST", f"/v1/jobs/{waiting}/cancel")
        assert (status, answer["state"]) == (200, "cancelled")
    assert waiting in [job["id"] for job in request(lab, "GET", "/v1/jobs")[1]["jobs"]]


def test_a_repeated_request_submits_once(lab):
    key = {"Idempotency-Key": "a"}
    first = submit(lab, "true", headers=key)
    assert submit(lab, "true", headers=key) == first == lab.store.jobs.last_id()
    assert submit(lab, "false", headers=key) == first + 1


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("GET", "/v1/jobs/999999", None, 404, "There is no job 999999"),
        ("GET", "/v1/jobs/999999/logs", None, 404, "There is no job 999999"),
        ("GET", "/v1/jobs/1/logs?follow=maybe", None, 400, "Give true or false"),
        ("GET", "/v2", None, 404, "no such route"),
        ("PUT", "/v1/jobs", None, 405, "takes another method"),
        ("GET", "/v1/jobs?state=queued", None, 400, "takes no 'state'"),
        ("POST", "/v1/jobs", b"", 400, "is not JSON"),
        ("POST", "/v1/jobs", b"\xff", 400, "is not JSON in UTF-8"),
        ("POST", "/v1/jobs", b"[]", 400, "only a list of jobs"),
        ("POST", "/v1/jobs", {"jobs": [{}]}, 400, "jobs[0]: There is no command"),
        ("POST", "/v1/jobs", {"jobs": [{"command": "a", "varm": 1}]}, 400, "Did you mean vram"),
        ("POST", "/v1/jobs", {"jobs": [{"command": "a", "cwd": "."}]}, 400, "not a full path"),
        ("POST", "/v1/jobs", {"jobs": [{"command": "a", "file": "/a"}]}, 400, "take `file`"),
        ("POST", "/v1/operations/get", {"job_id": "x"}, 400, "job_id: Input should be"),
        (
            "POST",
            "/v1/operations/update",
            {"jobs": {}, "update": {"options": {"priority": 9}, "names": []}},
            400,
            "1 to 5",
        ),
        pytest.param("POST", "/v1/jobs", b"[" * 100_000, 400, "more than 64 levels", id="deep"),
        pytest.param("POST", "/v1/jobs", b" " * (5 << 20), 413, "is over 4 MiB", id="large"),
        ("POST", "/v1/jobs", iter([b"{}"]), 411, "no Content-Length"),
    ],
)
def test_a_bad_request_gets_its_cause(lab, method, path, body, status, message):
    before = lab.store.jobs.last_id()
    found, answer = request(lab, method, path, body)
    assert (found, message in answer["error"]) == (status, True), answer
    assert lab.store.jobs.last_id() == before


def test_the_schema_describes_every_operation_and_its_real_answers(lab):
    job = lab.gated()
    job.started()
    queued = lab.submit("true", gpus=2, vram=None).id
    _, schema = request(lab, "GET", "/v1/openapi.json")
    assert {f"/v1/operations/{name}" for name in OPERATIONS} < schema["paths"].keys()
    asked = {"overview": {}, "details": {"job_id": job.job.id}, "explain": {"job_id": queued}}
    for name, arguments in asked.items():
        route = schema["paths"][f"/v1/operations/{name}"]["post"]
        answer = request(lab, "POST", f"/v1/operations/{name}", arguments)[1]
        for value, part in ((arguments, route["requestBody"]), (answer, route["responses"]["200"])):
            described = part["content"]["application/json"]["schema"]
            jsonschema.validate(value, described | {"components": schema["components"]})


def test_waiting_and_following_go_on_through_a_restart_of_the_server(lab):
    gated = lab.gated()
    job = lab.submit("sh", "-c", f"echo one; {' '.join(gated.command)} > /dev/null; echo two")
    gated.started(2)
    follower = lab.spawn("logs", "-f", job.id, env={"VRAMQ_URL": lab.home.api_url})
    until(lambda: follower.log.read_text() == "one\n")
    waiting = vramq.Client(lab.home.api_url).job(job.id)
    kill(lab.home.daemon_pid("api"))
    gated.exit()
    assert waiting.wait(60).state == "complete"
    assert follower.wait(60) == 0
    assert follower.log.read_text() == "one\ntwo\n"


def test_too_many_connections_are_refused_with_the_reason(lab):
    with contextlib.ExitStack() as stack:
        for _ in range(callers.MOST_CONNECTIONS):
            stack.enter_context(contextlib.closing(connect(lab)))
        status, answer = request(lab, "GET", "/v1/jobs")
        assert (status, answer["error"]) == (
            429,
            "You have 256 connections to the API. Close some.",
        )
    until(lambda: request(lab, "GET", "/v1/jobs")[0] == 200)
