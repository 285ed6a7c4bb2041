"""Compares what was submitted with what the jobs wrote, and with what the store recorded."""

import contextlib
from collections import Counter, defaultdict
from typing import NamedTuple

import redis

from tests.soak.cluster import CARD_MB, PATIENCE_S, answer
from tests.support import invariants
from vramq.broker.model.states import FINAL_STATES
from vramq.broker.store import Store, keys

DUMP_ALL = """local all = {}
for i, key in ipairs(redis.call('KEYS', '*')) do all[i] = {key, redis.call('DUMP', key)} end
return all"""


class Line(NamedTuple):
    position: int
    event: str
    job: int
    attempt: int
    rank: int
    card: str
    vram_mb: int
    step: int


class History:
    """The states that each job went through. Records expire too soon, so it reads the events."""

    def __init__(self, store):
        self.states = defaultdict(list)
        self._command = store.connection.command
        self._position = None

    def catch_up(self):
        entries = answer(lambda: self._command("XRANGE", keys.EVENTS, self._position or "-", "+"))
        if self._position:
            assert entries.pop(0)[0] == self._position, "Events were dropped before they were read."
        for position, event in entries:
            self._position = position
            for id in range(int(event["from"] or event["job"]), int(event["job"]) + 1):
                if self.states[id][-1:] != [event["state"]]:
                    self.states[id].append(event["state"])


def check_invariants(store, scratch):
    """Checks a copy that one script took, since the store itself is never still."""
    with redis.Redis.from_url(store.connection.url, protocol=2) as source:
        dumps = answer(lambda: source.eval(DUMP_ALL, 0))
    with scratch.client.pipeline(transaction=False) as pipeline:
        pipeline.flushall()
        for key, dump in dumps:
            pipeline.restore(key, 0, dump)
        pipeline.execute()
    with contextlib.closing(Store(scratch.url)) as copy:
        invariants.check(copy)


def check_jobs(work, history):
    """Only a preemption or the loss of its supervisor may repeat a job, and never beside itself."""
    ledger = list(_read(work.ledger))
    written = defaultdict(list)
    for line in ledger:
        written[line.job].append(line)
    unknown = written.keys() - work.jobs.keys()
    assert not unknown, f"Jobs ran whose ids nobody was given: {unknown}"
    for id, expected in work.jobs.items():
        lines, states = written[id], history.states[id]
        evidence = f"Job {id}, {expected}, went through {states} and wrote {lines}."
        assert [state for state in states if state in FINAL_STATES] == [expected.state], evidence
        assert states[-1] == expected.state, evidence
        if expected.state == "cancelled":
            assert lines == [], evidence
        elif expected.sort == "resumable":
            _check_turns(lines, states, evidence)
        else:
            if expected.is_lost_once and len({line.attempt for line in lines}) == 2:
                lines = _after_the_lost_attempt(lines, evidence)
            once = [(rank, event) for rank in range(expected.ranks) for event in ("end", "start")]
            assert sorted((line.rank, line.event) for line in lines) == once, evidence
            assert len({line.attempt for line in lines}) == 1, evidence
            assert len({line.card.partition(":")[0] for line in lines}) == expected.ranks, evidence
            for earlier in expected.after:
                assert written[earlier][-1].position < lines[0].position, evidence
    _check_cards(ledger)


def check_calls(work):
    for name, call in work.calls.items():
        assert call.result(PATIENCE_S) == name, f"The call {name} got the result of another."
    served = Counter(work.call_ledger.read_text().split())
    # A call that raised an error may have been queued. It too must not run twice.
    served.subtract(work.unanswered_calls & served.keys())
    served.subtract(work.calls.keys())
    wrong = {name: surplus for name, surplus in served.items() if surplus}
    assert not wrong, f"These calls ran so many times too often: {wrong}"


def _after_the_lost_attempt(lines, evidence):
    lost = [line for line in lines if line.attempt == lines[0].attempt]
    assert lines[: len(lost)] == lost, evidence
    ranks = {line.rank for line in lost}
    whole = sorted((rank, event) for rank in ranks for event in ("end", "start"))
    assert sorted((line.rank, line.event) for line in lost) == whole, evidence
    return lines[len(lost) :]


def _check_turns(lines, states, evidence):
    turns = [(line.event, line.attempt) for line in lines if line.event != "step"]
    attempts = sorted({line.attempt for line in lines})
    assert turns == [(event, n) for n in attempts for event in ("start", "end")], evidence
    assert 2 <= len(attempts) <= attempts[-1] == 1 + states.count("stopping"), evidence
    steps = [line.step for line in lines if line.event == "step"]
    assert steps == list(range(1, len(steps) + 1)), evidence


def _check_cards(ledger):
    held = Counter()
    for line in ledger:
        host, _, indices = line.card.partition(":")
        for index in indices.split(","):
            held[host, index] += {"start": 1, "step": 0, "end": -1}[line.event] * line.vram_mb
            assert held[host, index] <= CARD_MB, line


def _read(path):
    for position, text in enumerate(path.read_text().splitlines()):
        event, job, attempt, rank, hosts, indices, vram_mb, step = text.split()
        card = f"{hosts.split(',')[int(rank)]}:{indices}"
        numbers = int(job), int(attempt), int(rank)
        yield Line(position, event, *numbers, card, int(vram_mb), int(step))
