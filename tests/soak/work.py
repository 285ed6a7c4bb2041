"""The mixed work. Threads submit it, so that kills also fall in the middle of submissions."""

import contextlib
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import vramq
from tests.soak import warm_function
from tests.soak.cluster import PATIENCE_S, answer
from tests.support.processes import until
from vramq.broker.store import keys
from vramq.broker.store.submissions import IN_DOUBT
from vramq.service.models import Selection, Update

JOB = Path(__file__).with_name("job.sh")
BACKLOG = 240


@dataclass
class Expected:
    sort: str
    state: str = "complete"
    after: tuple[int, ...] = ()
    ranks: int = 1
    is_lost_once: bool = False


class Work:
    def __init__(self, cluster, folder, rng):
        folder.mkdir()
        self.cluster, self.folder = cluster, folder
        self.ledger, self.call_ledger = folder / "ledger", folder / "calls"
        self.jobs = {}
        self.calls = {}
        self.unanswered_calls = set()
        self.backlogs = []
        self.routes = []
        self._rng = rng
        self._numbers = itertools.count()
        self._deck, self._pending = [], []
        self._threads = ThreadPoolExecutor(16)
        # With a URL, a client leaves it to `up` to bring Redis back.
        self.clients = {
            "Redis": vramq.Client(cluster.proxy.url),
            "the API": vramq.Client(cluster.lab.home.api_url),
            "the spared API": vramq.Client(cluster.spared.home.api_url),
        }
        self._routes = itertools.cycle(self.clients)

    def add(self, sort=None):
        """Starts to submit a piece of work, by default of the next sort in the deck."""
        self._deck = self._deck or self._rng.sample(SORTS, len(SORTS))
        route, seed = next(self._routes), self._rng.random()
        self.routes.append(route)
        piece = Piece(self, self.clients[route], f"piece-{next(self._numbers)}", seed)
        self._pending.append(self._threads.submit(piece.run, sort or self._deck.pop()))

    def lose_a_job(self):
        """Kills the supervisor of a running job, which may then run once more."""

        def may_be_lost(id):
            found = self.jobs.get(id)
            return found and found.sort not in ("resumable", "steered") and not found.is_lost_once

        def attempt():
            if all(each.done() for each in self._pending):
                self.add(Piece.plain)
            return self.cluster.kill_a_supervisor(may_be_lost)

        id = until(attempt, PATIENCE_S)
        self.jobs[id] = replace(self.jobs[id], is_lost_once=True)

    def fill_caches(self, jobs):
        """Runs quick, unlike jobs, since a cache that is still filling looks like a leak."""
        # The API server keeps the memory that its largest request needed, so these are as large.
        for first in range(0, jobs, BACKLOG):
            self.clients["the spared API"].submit_many(
                {"command": ["true"], "vram": "3G", "time": f"{600 + n}s", "cwd": self.folder}
                for n in range(first, first + BACKLOG)
            )
            until(lambda: self.cluster.store.jobs.counts()["queued"] < 20, PATIENCE_S)

    def await_submissions(self, but=0):
        while len(self._pending) > but:
            self._pending.pop(0).result()

    def close(self):
        self._threads.shutdown(cancel_futures=True)
        for client in self.clients.values():
            client.close()


class Piece:
    """Jobs that belong together. None ends, and so none expires, before all are submitted."""

    def __init__(self, work, client, name, seed):
        self.work, self.client, self.name = work, client, name
        self.rng = random.Random(seed)
        self._gate = work.folder / name
        self._numbers = itertools.count()

    def run(self, sort):
        try:
            sort(self)
        finally:
            self._gate.touch()

    def plain(self):
        for _ in range(4):
            code = self.rng.choice([0, 0, 0, 7])
            expected = Expected("plain", "failed" if code else "complete")
            self._submit(expected, self._command(code), **self._unlike())

    def backlog(self):
        jobs = [{"command": self._command()} | self._unlike(least_mb=3000) for _ in range(BACKLOG)]
        self._queue(
            Expected("backlog"),
            lambda common: self.client.submit_many(job | common for job in jobs),
        )
        command = self.work.cluster.store.connection.command
        self.work.backlogs.append(answer(lambda: command("SCARD", keys.READY_SETS)))

    def sweep(self):
        cap = self.rng.choice(["", "%3"])
        self._submit(Expected("sweep"), self._command(), array=f"1-10{cap}", vram="2G")

    def pipeline(self):
        def stage(state="complete", code=0, **options):
            after = tuple(id for name in options if "after" in name for id in options[name])
            expected = Expected("pipeline", state, after)
            return self._submit(expected, self._command(code), vram="1G", **options)

        first = stage()
        middle = stage(after=first, array="1-3")
        broken = stage("failed", code=7, after=first)
        stage("cancelled", after=broken)
        stage(after=middle, after_any=broken)

    def gang(self):
        self._submit(Expected("gang", ranks=2), self._command(), nodes=2, vram="3G", priority=4)

    def resumable(self):
        """The host has no room for both jobs, so the urgent one has to preempt the other."""
        host, gpus = self.rng.choice([("lab", 2), ("spared", 1)])
        room = {"host": host, "gpus": gpus, "vram": "13G"}
        checkpoint = self._gate.with_suffix(".checkpoint")
        command = [*self._command(seconds=0.1), checkpoint]
        self._submit(Expected("resumable"), command, resumable=True, priority=4, **room)
        self._gate.touch()
        until(checkpoint.exists, 2 * PATIENCE_S)
        self._gate = self._gate.with_suffix(".urgent")
        self._submit(Expected("urgent"), self._command(), priority=5, **room)

    def steered(self):
        """Two clients change one job at the same moments, and each change must hold."""
        [id] = self._submit(Expected("steered"), self._command(), vram="1G", hold=True, priority=4)
        job, store = Selection([str(id)]), self.work.cluster.store
        services = [client._service for client in self.rng.sample([*self.work.clients.values()], 2)]

        def together(action, *arguments):
            with ThreadPoolExecutor(2) as threads:
                return [*threads.map(action, services, *arguments)]

        def update(service, values):
            assert answer(lambda: service.update(job, Update.parse(values))).changed == [id]

        def send_signal(service):
            with contextlib.suppress(vramq.BrokerError):
                return service.signal(job, "WINCH").changed == [id]

        for number in range(100, 105):
            together(update, [{"vram": f"{number}M"}, {"time": f"{number}h"}])
            request = answer(lambda: store.jobs.get(id)).shape.request
            assert (request.vram_mb, request.time_s) == (number, 3600 * number)
        together(lambda service: answer(lambda: service.release(job)))
        until(lambda: answer(lambda: store.jobs.states([id])) == ["running"], 2 * PATIENCE_S)
        # A signal whose sender got an error may or may not have been sent.
        sent = [each for _ in range(5) for each in together(send_signal)]
        signals = answer(lambda: store.jobs.get(id)).attempts[0].members[0].signals
        assert sent.count(True) <= len(signals) <= sent.count(True) + sent.count(None)

    def warm(self):
        def call():
            name = f"{self.name}-{next(self._numbers)}"
            arguments = [str(self.work.call_ledger), name]
            try:
                self.work.calls[name] = self.client.call(
                    warm_function.note, arguments, vram="2G", idle="1s", priority=4
                )
            except vramq.BrokerError:
                self.work.unanswered_calls.add(name)
                raise

        for _ in range(10):
            answer(call)

    def _command(self, code=0, seconds=None):
        seconds = seconds or self.rng.choice([0, 0, 0.05, 0.2, 0.5])
        return ["sh", JOB, self.work.ledger, self._gate, seconds, code]

    def _unlike(self, least_mb=1000):
        size, limit = self.rng.randrange(least_mb, 6000), self.rng.randrange(3600, 36000)
        return {"vram": f"{size}M", "time": f"{limit}s"}

    def _submit(self, expected, command, **options):
        def send(common):
            jobs = self.client.submit(command, **options, **common)
            return jobs if isinstance(jobs, list) else [jobs]

        return self._queue(expected, send)

    def _queue(self, expected, send):
        """Repeats a submission as a user would. If one is in doubt, it first looks for the jobs."""
        group = f"{self.name}-{next(self._numbers)}"

        def attempt():
            try:
                return send({"group": group, "cwd": self.work.folder})
            except vramq.BrokerError as error:
                if IN_DOUBT in str(error):
                    return answer(lambda: self.client.jobs(group=group))

        ids = [job.id for job in until(attempt, PATIENCE_S)]
        assert not any(id in self.work.jobs for id in ids), "An id was given out twice."
        self.work.jobs.update(dict.fromkeys(ids, expected))
        return ids


SORTS = [
    *[Piece.plain, Piece.sweep, Piece.gang] * 2,
    Piece.pipeline,
    Piece.pipeline,
    Piece.resumable,
    Piece.steered,
    Piece.warm,
]
