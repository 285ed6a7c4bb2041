"""Monitors one member, from whatever state it is found in until its end is recorded."""

import contextlib
import errno
import logging
import os
import select
import time
from collections.abc import Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from vramq.broker.errors import Error, InputError, JobError
from vramq.broker.host import disk
from vramq.broker.model.attempts import Member, Outcome
from vramq.broker.store.members import Claim, PortTakenError, Report
from vramq.broker.text import printable, summary
from vramq.gpu_worker import spool
from vramq.gpu_worker.job import processes, runner, starter
from vramq.gpu_worker.spool import Found, Operation, SpoolFile, decide
from vramq.gpu_worker.worker import (
    clean_up,
    diagnosis,
    launch,
    outcomes,
    payloads,
    progress,
    variables,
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
# The whole history is sent each time, so a longer one is sent less often.
_HISTORY_BYTES_PER_S = 2000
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
        self._prepared_at: int | None = None
        """The size of the log when --prepare ended."""
        self._has_copy = False
        self._tail = b""
        self._history: str | None = None
        """The history of its figures, while the store does not have it yet."""
        self._ask_at = self._tail_at = self._history_at = 0.0
        self._trouble = self._bug = ""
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
                self._note_bug(error)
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
            if member and not self._has_copy:
                self._keep_copy_of_job()
        elif file.found is not Found.EXITED:
            # No supervisor holds the file, so any that this monitor started has died.
            self._take_back_supervisor(_TICK_S)
        match decide(file.found, file.marks.get("id"), member):
            case Operation.WATCH:
                if member and member.master_port:
                    file.allow_start(variables.rendezvous(member.master_port))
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
                try:
                    refusal = self._start(claim, file)
                except disk.NoRoomError as error:
                    refusal = outcomes.without_room(self._context.host_id.name, error)
                if refusal is None:
                    return False
                self._finish(refusal)
            case Operation.RECORD:
                self._record(file, file.marks["exit"])
            case Operation.RECORD_UNSTARTED:
                self._finish(Outcome(cause="stopped", reason="stopped before it started"))
            case Operation.RECORD_LOST:
                if not clean_up.end_leftovers(self._context, self._token, file.marks):
                    return False
                self._record_orphan(file)
        return True

    def _note_bug(self, error: Exception) -> None:
        """Logs an error that is due to this member or to a bug. Raises a temporary error again."""
        is_shortage = isinstance(error, OSError) and error.errno in _SHORTAGES
        if is_shortage or (isinstance(error, Error) and not isinstance(error, InputError)):
            raise error
        if summary(error) != self._bug:
            self._bug = summary(error)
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
        if claim.missing:
            return outcomes.without_blob(claim.missing)
        if context.workspace.is_shared and (refusal := outcomes.without_account(claim)):
            return refusal
        try:
            upload = payloads.deliver(context, claim) if claim.payloads or claim.upload else None
        except JobError as error:
            return outcomes.without_payload(error)
        booked = [cards[booking.uuid] for booking in claim.member.bookings]
        job_launch = launch.build(context, claim, booked, upload)
        if job_launch.owner:
            file.note_owner(job_launch.owner)
        if self._supervisor:
            context.supervisors.dismiss(self._supervisor)
        self._supervisor = context.supervisors.hand_over(job_launch, file.fd)
        return None

    def _report(self, file: SpoolFile) -> Member | None:
        """Returns the store's record. Asks again only with news, or when the last answer is old."""
        now = time.monotonic()
        report = self._news().model_copy(update={"pid": file.marks.get("pid")})
        tail = read_end(self._log, _TAIL_BYTES) if now >= self._tail_at else self._tail
        if now >= self._history_at:
            self._history = self._figures.new_history() or self._history
        if report != self._reported or tail != self._tail or self._history or now >= self._ask_at:
            news = report if report != self._reported else _NOTHING_NEW
            if self._history:
                news = news.model_copy(update={"history": self._history})
            self._member = self._context.store.members.report(
                self._context.host_id,
                self._token,
                news,
                tail if tail != self._tail else b"",
                file.run_time_ms(),
            )
            if tail != self._tail:
                self._tail = tail
                self._tail_at = now + _TAIL_INTERVAL_S
            if self._history:
                self._history_at = now + len(self._history) / _HISTORY_BYTES_PER_S
            self._reported, self._history = report, None
            self._ask_at = now + _ASK_INTERVAL_S
        return self._member

    def _keep_copy_of_job(self) -> None:
        """With the copy, a store that is restored from an earlier backup can adopt the member."""
        if copy := self._context.store.members.copy_job(self._context.host_id, self._token):
            self._has_copy = True
            # The draft is a scratch file too, so it is removed even if this worker is killed.
            draft = Path(self._context.workspace.scratch(self._token, "draft"))
            with contextlib.suppress(OSError):
                draft.touch(0o600)
                with draft.open("wb", buffering=0) as file:
                    disk.write(file.fileno(), copy)
                draft.replace(self._context.workspace.scratch(self._token, "record"))

    def _news(self) -> Report:
        before = self._reported
        prepared = None if self._prepared_at is None else True
        progress_file = self._context.workspace.scratch(self._token, "progress")
        claimed = None
        figures = before.figures
        if self._figures.needs_history:
            [stored] = self._context.store.reports.histories([job_id_of(self._token)])
            self._figures.continue_from(stored, self._token)
        try:
            claimed = progress.current(progress_file, self._log, self._prepared_at or 0)
            figures = self._figures.current()
            progress.trim(progress_file)
        except Exception as error:
            # Whatever the job has written, it must still be possible to stop it and record it.
            self._note_bug(error)
        changes_file = self._context.workspace.scratch(self._token, "changes")
        changed = read_end(changes_file, starter.LONGEST_CHANGES).decode(errors="replace")
        return Report(
            prepared=prepared,
            progress=claimed or (before.progress if prepared == before.prepared else None),
            figures=figures,
            changed_code=printable(changed, 200) or None,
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
        if file.marks["pid_space"] != processes.pid_space():
            return True
        member = self._stored_member()
        return bool(member and spool.is_from_another_boot(member.spool_id or ""))

    def _record(self, file: SpoolFile, mark: Mapping[str, Any]) -> None:
        result = read_end(
            self._context.workspace.scratch(self._token, "result"), runner.LARGEST_RESULT
        )
        exception = diagnosis.exception(result, self._log) if mark.get("status") == 1 else ""
        # A job may finish within its notice, and only its progress tells that from a save.
        if mark.get("left_at_notice") and mark["status"] == 0:
            progress_file = self._context.workspace.scratch(self._token, "progress")
            mark = (
                {**mark, "cause": "exited"} if progress.claims_to_be_done(progress_file) else mark
            )
        outcome = outcomes.from_exit_mark(mark, self._context.host_id.name, exception)
        if outcome.cause == "stopped" or (outcome.cause == "exited" and outcome.exit_code):
            try:
                outcome = diagnosis.refine(
                    self._context, self._token, outcome, file.marks.get("stop")
                )
            except Exception as error:
                # The exit status is worth recording even without a diagnosis.
                self._note_bug(error)
        if outcome.exit_code == 0 and len(result) > disk.SMALL_BYTES:
            try:
                # Redis may be on this disk, and writes a copy of its own.
                disk.require_room(self._context.workspace.path, len(result))
            except disk.NoRoomError as error:
                outcome = outcomes.without_result(outcome, self._context.host_id.name, error)
        pickled = payloads.collect(self._context, self._token)
        self._finish(outcome, pickled or (result if outcome.exit_code == 0 else b""))

    def _stored_member(self) -> Member | None:
        return self._context.store.members.report(self._context.host_id, self._token, _NOTHING_NEW)

    def _lost(self, what_happened: str) -> Outcome:
        return Outcome(cause="lost", reason=f"host {self._context.host_id.name} {what_happened}")

    def _finish(self, outcome: Outcome, result: bytes = b"") -> None:
        tail, report = read_end(self._log, _TAIL_BYTES), self._news()
        self._history = self._figures.new_history() or self._history
        report = report.model_copy(update={"history": self._history})
        if remark := self._figures.remark():
            reason = "; ".join(filter(None, [outcome.reason, remark]))
            outcome = outcome.model_copy(update={"reason": reason})
        self._context.store.members.finish(
            self._context.host_id,
            self._token,
            outcome,
            report=report,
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
