"""Monitors one member, from whatever state it is found in until its end is recorded."""

import errno
import logging
import os
import select
import time
from collections.abc import Mapping
from multiprocessing.connection import wait
from typing import Any

from vramq.broker import sources
from vramq.broker.errors import Error, InputError
from vramq.broker.jobs import Member, Outcome
from vramq.broker.store.members import Claim, PortTakenError, Report
from vramq.broker.text import printable, summary
from vramq.gpu_worker import spool
from vramq.gpu_worker.job import runner, snapshots
from vramq.gpu_worker.job.supervisor import Launch
from vramq.gpu_worker.spool import Found, Operation, SpoolFile, decide
from vramq.gpu_worker.worker import (
    launch,
    leftovers,
    oom,
    outcomes,
    payloads,
    progress,
    shared_launch,
    tracebacks,
)
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.figures import Figures
from vramq.gpu_worker.worker.supervisor_pool import (
    SupervisorConnection,
    SupervisorError,
)
from vramq.gpu_worker.workspace import exists, job_id_of, read_end

log = logging.getLogger(__name__)

_TICK_S = 0.5
# If this is too short, even tiny jobs send a report. If too long, the pid and output show late.
_FIRST_TICK_S = 0.1
# A stop comes with a wake-up message. The store is also asked this often, in case that was lost.
_ASK_INTERVAL_S = 3
_MEASURE_TIMEOUT_S = 10
_TAIL_INTERVAL_S = 30
_TAIL_BYTES = 8 << 10
_NOTHING_NEW = Report()
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class Monitor:
    def __init__(self, context: WorkerContext, token: str) -> None:
        self._context = context
        self._token = token
        self._spool = context.workspace.spool(token)
        self._log = context.workspace.log(token)
        self._wakeups = os.eventfd(0, os.EFD_CLOEXEC)
        self._supervisor: SupervisorConnection | None = None
        self._member: Member | None = None
        self._reported = _NOTHING_NEW
        self._figures = Figures(context.workspace.scratch(token, "report"))
        self._changed_code: str | None = None
        self._prepared_at: int | None = None
        """The size of the log when --prepare ended."""
        self._tail = b""
        self._ask_at = self._tail_at = 0.0
        self._trouble = self._fault = ""
        self._supervisor_error: str | None = None

    def wake(self) -> None:
        """Makes the monitor ask the store again now."""
        os.eventfd_write(self._wakeups, 1)

    def run(self) -> None:
        tick_s = _FIRST_TICK_S
        while not self._context.closing.is_set():
            try:
                if self._step():
                    return
            except (Error, OSError) as error:
                # The job goes on while the store or the disk fails, and the step is tried again.
                if str(error) != self._trouble:
                    self._trouble = str(error)
                    log.warning("Monitoring member %s failed for now: %s", self._token, error)
            self._wait(tick_s)
            tick_s = _TICK_S

    def close(self) -> None:
        os.close(self._wakeups)
        # The supervisor closes the spool file just before it says that it is free.
        if not self._context.closing.is_set():
            self._take_back_supervisor(_TICK_S)
        if self._supervisor:
            self._context.supervisors.dismiss(self._supervisor)

    def _step(self) -> bool:
        """Takes the next step. Returns True when the member needs no more monitoring."""
        workspace = self._context.workspace
        if not exists(workspace.spool("")):
            workspace.create()
        with SpoolFile(self._spool) as file:
            try:
                if not self._advance(file):
                    return False
            except Exception as error:
                self._note_fault(error)
                if file.found is Found.HELD:
                    return False
                # Trying again would fail again, and the card would stay booked for ever.
                self._fail(file, summary(error))
            # The files hold the only copy of the result, so they stay until the store has it.
            workspace.clear(self._token)
            return True

    def _advance(self, file: SpoolFile) -> bool:
        """Carries out the next operation. Returns True once the store has the member's end."""
        self._prepared_at = file.marks.get("prepared")
        claim = self._claim(file) if file.found is Found.FRESH else None
        member = claim.member if claim else None
        if file.found is Found.HELD:
            member = self._report(file)
        elif file.found is not Found.EXITED:
            # No supervisor holds the file, so any that this monitor started has died.
            self._take_back_supervisor(_TICK_S)
        match decide(file.found, file.marks.get("id"), member):
            case Operation.WATCH:
                if member and member.master_port:
                    file.allow_start(launch.rendezvous(member.master_port))
                if member and member.time_s:
                    file.set_time_limit(member.time_s)
                file.ask_to_signal(member.signals if member else ())
                return False
            case Operation.STOP:
                file.ask_to_stop(member.stop if member else None)
                return False
            case Operation.START if self._supervisor_error:
                self._fail(file, self._supervisor_error)
            case Operation.START:
                assert claim
                refusal = self._start(claim, file)
                if refusal is None:
                    return False
                self._finish(refusal)
            case Operation.RECORD:
                self._record(file, file.marks["exit"])
            case Operation.RECORD_UNSTARTED:
                self._finish(Outcome(cause="stopped", reason="stopped before it started"))
            case Operation.RECORD_LOST:
                if not self._end_leftovers(file):
                    return False
                self._record_orphan(file)
        return True

    def _end_leftovers(self, file: SpoolFile) -> bool:
        if self._context.workspace.is_shared:
            return shared_launch.end_leftovers(self._context, self._token, file.marks)
        return leftovers.end(self._token, file.marks, self._context.closing)

    def _note_fault(self, error: Exception) -> None:
        """Logs an error that is due to this member or to a bug. Raises a temporary error again."""
        is_shortage = isinstance(error, OSError) and error.errno in _SHORTAGES
        if is_shortage or (isinstance(error, Error) and not isinstance(error, InputError)):
            raise error
        if summary(error) != self._fault:
            self._fault = summary(error)
            log.error("Monitoring member %s failed.", self._token, exc_info=error)

    def _fail(self, file: SpoolFile, error: str) -> None:
        host = self._context.host_id.name
        if file.found is Found.FRESH:
            reason = f"vramq could not start it on {host}: {error}. See the worker's log there"
            self._finish(Outcome(cause="unstartable", exit_code=126, reason=reason))
        else:
            self._finish(self._lost(f"could not record its end: {error}"))

    def _claim(self, file: SpoolFile) -> Claim | None:
        # A job that is not claimed goes back to the queue with the next heartbeat.
        if problem := self._context.workspace.disk_problem():
            raise Error(problem)
        members = self._context.store.members
        host_id = self._context.host_id
        while True:
            try:
                port = launch.free_port()
                return members.claim(host_id, self._token, file.marks["id"], port, self._log)
            except PortTakenError:
                continue

    def _start(self, claim: Claim, file: SpoolFile) -> Outcome | None:
        """Hands the member to a supervisor. Returns an outcome if this host cannot run it."""
        context = self._context
        cards = {card.uuid: card for card in context.inventory.cards}
        if any(booking.uuid not in cards for booking in claim.member.bookings):
            return self._lost("no longer has the card that was booked")
        if context.workspace.is_shared and (refusal := shared_launch.refusal(claim)):
            return refusal
        if claim.payloads and (refusal := payloads.deliver(context, claim)):
            return refusal
        booked = [cards[booking.uuid] for booking in claim.member.bookings]
        by_uuid = launch.needs_uuids(context, booked)
        job_launch = launch.prepare(claim, booked, context.workspace, context.programs, by_uuid)
        if claim.script:
            launch.place_script(context, claim, job_launch)
        if context.workspace.is_shared:
            job_launch = shared_launch.prepare(context, claim, booked, job_launch)
            file.note_owner(claim.owner)
        else:
            job_launch = self._as_own_job(claim, job_launch)
        launch.add_launcher(claim, job_launch)
        if self._supervisor:
            context.supervisors.dismiss(self._supervisor)
        self._supervisor = context.supervisors.hand_over(job_launch, file.fd)
        return None

    def _as_own_job(self, claim: Claim, job_launch: Launch) -> Launch:
        """Completes the launch of a job that runs under the worker's own account."""
        context = self._context
        root = claim.spec.root or ""
        if digest := claim.snapshot:
            shim = context.programs.shim_folder()
            copy = context.workspace.path / "snapshots" / digest
            snapshots.unpack(copy, lambda: context.store.jobs.blob(digest), shim)
            job_launch = snapshots.redirect(job_launch, root, copy, shim)
        elif claim.sources:
            changed = sources.changed(root, context.store.jobs.blob(claim.sources) or "{}")
            self._changed_code = printable(", ".join(changed), 200) or None
        if claim.spec.warm:
            url = context.store.connection.url
            job_launch["command"] = launch.warm_command(context, claim, job_launch["command"], url)
        return job_launch

    def _report(self, file: SpoolFile) -> Member | None:
        """Returns the store's record. Asks again only with news, or when the last answer is old."""
        now = time.monotonic()
        report = self._news().model_copy(update={"pid": file.marks.get("pid")})
        tail = read_end(self._log, _TAIL_BYTES) if now >= self._tail_at else self._tail
        if report != self._reported or tail != self._tail or now >= self._ask_at:
            news = report if report != self._reported else _NOTHING_NEW
            self._member = self._context.store.members.report(
                self._context.host_id, self._token, news, tail if tail != self._tail else b""
            )
            if tail != self._tail:
                self._tail = tail
                self._tail_at = now + _TAIL_INTERVAL_S
            self._reported = report
            self._ask_at = now + _ASK_INTERVAL_S
        return self._member

    def _news(self) -> Report:
        before = self._reported
        prepared = None if self._prepared_at is None else True
        progress_file = self._context.workspace.scratch(self._token, "progress")
        claimed = None
        figures = before.figures
        try:
            claimed = progress.current(progress_file, self._log, self._prepared_at or 0)
            figures = self._figures.current()
        except Exception as error:
            # Whatever the job has written, it must still be possible to stop it and record it.
            self._note_fault(error)
        if self._context.workspace.is_shared:
            self._changed_code = shared_launch.changed_code(self._context, self._token)
        return Report(
            prepared=prepared,
            progress=claimed or (before.progress if prepared == before.prepared else None),
            figures=figures,
            changed_code=self._changed_code,
        )

    def _record_orphan(self, file: SpoolFile) -> None:
        if "leader_exit" in file.marks:
            self._record(file, file.marks["leader_exit"])
        elif self._was_claimed_before_a_restart(file):
            self._finish(self._lost("restarted"))
        elif self._supervisor_error:
            self._finish(self._lost(f"lost its supervisor: {self._supervisor_error}"))
        elif "started" in file.marks:
            self._finish(self._lost("lost its supervisor"))
        else:
            self._finish(self._lost("lost its spool"))

    def _was_claimed_before_a_restart(self, file: SpoolFile) -> bool:
        if file.marks["pid_space"] != spool.pid_space():
            return True
        member = self._stored_member()
        return bool(member and spool.is_from_another_boot(member.spool_id or ""))

    def _record(self, file: SpoolFile, mark: Mapping[str, Any]) -> None:
        result = read_end(
            self._context.workspace.scratch(self._token, "result"), runner.LARGEST_RESULT
        )
        exception = self._exception(result) if mark.get("status") == 1 else ""
        # A job may finish within its notice, and only its progress tells that from a save.
        if mark.get("left_at_notice") and mark["status"] == 0:
            progress_file = self._context.workspace.scratch(self._token, "progress")
            mark = (
                {**mark, "cause": "exited"} if progress.claims_to_be_done(progress_file) else mark
            )
        outcome = outcomes.from_exit_mark(mark, self._context.host_id.name, exception)
        if outcome.cause == "stopped" or (outcome.cause == "exited" and outcome.exit_code):
            try:
                outcome = self._diagnose(outcome, file)
            except Exception as error:
                # The exit status is worth recording even without a diagnosis.
                self._note_fault(error)
        pickled = payloads.collect(self._context, self._token)
        self._finish(outcome, pickled or (result if outcome.exit_code == 0 else b""))

    def _exception(self, result: bytes) -> str:
        """Returns the exception from a call's result file, or else from the command's log."""
        if result:
            return result[:1000].decode(errors="replace")
        line = tracebacks.last_exception(read_end(self._log, oom.WINDOW))
        return f"exited with code 1: {line}" if line else ""

    def _diagnose(self, outcome: Outcome, file: SpoolFile) -> Outcome:
        store = self._context.store
        stopped_for = file.marks.get("stop") if outcome.cause == "stopped" else None
        if stopped_for == "stalled":
            return outcomes.stalled(outcome)
        if stopped_for == "wrong_card":
            return outcomes.on_wrong_card(outcome)
        member = self._measured_member(patient=outcome.cause == "exited")
        if member is None or not member.bookings:
            return outcome
        output = read_end(self._log, oom.WINDOW) if outcome.cause == "exited" else b""
        if not member.simulated and outcomes.died_without_fabric(output):
            return outcomes.without_fabric(outcome, member)
        if member.stop == "bad_gpu":
            return outcomes.on_bad_gpu(outcome, member)
        if not oom.ran_out(output) and stopped_for != "over_booking":
            return outcome
        job = store.jobs.get(job_id_of(self._token))
        hosts = [host for host, status in store.hosts.inventories() if status != "offline"]
        spec = store.jobs.spec(job.id)
        return outcomes.out_of_vram(outcome, job, member, bool(spec and spec.retry_oom), hosts)

    def _measured_member(self, *, patient: bool) -> Member | None:
        """Returns the store's record. If `patient`, first waits for the cards to be measured."""
        # A card may have failed or filled up just before the member exited.
        give_up = time.monotonic() + (_MEASURE_TIMEOUT_S if patient else 0)
        while True:
            member = self._stored_member()
            if not member or not member.bookings or member.simulated or member.measured_after_exit:
                return member
            if time.monotonic() >= give_up:
                return member
            if self._context.closing.wait(_TICK_S / 5):
                raise Error("The worker is stopping.")

    def _stored_member(self) -> Member | None:
        return self._context.store.members.report(self._context.host_id, self._token, _NOTHING_NEW)

    def _lost(self, what_happened: str) -> Outcome:
        return Outcome(cause="lost", reason=f"host {self._context.host_id.name} {what_happened}")

    def _finish(self, outcome: Outcome, result: bytes = b"") -> None:
        tail = read_end(self._log, _TAIL_BYTES)
        self._context.store.members.finish(
            self._context.host_id,
            self._token,
            outcome,
            report=self._news(),
            tail=tail,
            result=result,
        )

    def _wait(self, tick_s: float) -> None:
        """Waits until the supervisor is done, `wake` is called, or the next tick is due."""
        events = select.poll()
        events.register(self._wakeups, select.POLLIN)
        if self._supervisor:
            events.register(self._supervisor.socket, select.POLLIN)
        for fd, _ in events.poll(tick_s * 1000):
            if fd == self._wakeups:
                os.eventfd_read(fd)
                self._ask_at = 0
            else:
                self._take_back_supervisor(0)

    def _take_back_supervisor(self, timeout_s: float) -> None:
        """Returns the supervisor to the pool if it finishes or dies within the timeout."""
        if not (self._supervisor and wait([self._supervisor.socket], timeout_s)):
            return
        supervisor, self._supervisor = self._supervisor, None
        try:
            self._context.supervisors.take_back(supervisor)
        except SupervisorError as error:
            log.warning("The supervisor of member %s died. %s", self._token, error)
            self._supervisor_error = printable(str(error).rpartition("\n")[2], 200)
            # Supervisors that keep being killed must not be started in a tight loop.
            self._context.closing.wait(_TICK_S)
