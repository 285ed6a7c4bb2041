"""Keeps what this host holds for its jobs within log_budget, at the cost of who has the most.

Only logs are ever removed for that. If other files alone pass it, the owner who has the most can
upload no more, and start no job that would leave more.
"""

import contextlib
import errno
import itertools
import json
import math
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from vramq.broker.errors import JobError
from vramq.broker.host import disk, log_files
from vramq.broker.host.folders import size_of_tree
from vramq.broker.model.hosts import FileUse
from vramq.broker.units import format_bytes
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.upload_folders import UploadFolders
from vramq.gpu_worker.workspace import Workspace, exists, is_token, job_id_of, remove

# These are shares of the disk. Logs give way before it is full, unless they are a trifle of it.
_DEFAULT_BUDGET = 0.5
_KEPT_FREE = 0.02
_LEAST_BUDGET = 0.01
# Logs are removed down to this share of the budget, so that it is not passed again at once.
_LOW_MARK = 0.9
_SHORTEST_PAUSE_S = 10
# Adding up the files takes at most this share of the time, unless the disk fills quickly.
_TIME_SHARE = 0.01
_MOST_OWNERS_NAMED = 5
_BATCH = 2000
_EXCESS_NOTE = "over_budget.json"
_NOBODY = "(unknown)"


class _File(NamedTuple):
    written_at: float
    key: str
    """The token of its member, or the digest of its blob."""
    size: int
    is_log: bool


class _Holdings:
    def __init__(self) -> None:
        self.total: Counter[str] = Counter()
        self.besides_logs: Counter[str] = Counter()
        self.logs: dict[str, list[_File]] = defaultdict(list)


def check_may_add(workspace: Workspace, owner: str) -> None:
    """Raises JobError if the owner must start no job that leaves files on this host."""
    with contextlib.suppress(FileNotFoundError):
        if problem := json.loads((workspace.path / _EXCESS_NOTE).read_text()).get(owner):
            raise JobError(problem)


class Budget:
    def __init__(self, context: WorkerContext, uploads: UploadFolders) -> None:
        self._store, self._host_id = context.store, context.host_id
        self._workspace = context.workspace
        self._uploads = uploads
        self._of_uploads: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._due = 0.0
        self._used = 0
        self._due_at_room = 0
        self._reported: FileUse | None = None
        self._unreported: list[str] = []

    def enforce(self) -> None:
        """Adds up the files when that is due, and removes logs if they take too much."""
        started, path = time.monotonic(), self._workspace.path
        if started < self._due and disk.room(path) >= self._due_at_room:
            return
        of_uploads: Counter[str] = Counter()
        for owner, size in self._uploads.sizes():
            of_uploads[owner] += size
        with self._lock:
            self._of_uploads = of_uploads
            self._used = sum(file.size for file in self._files()) + of_uploads.total()
            limit = self._limit()
            held = _Holdings()
            if self._used > limit / 2 or disk.is_full(path):
                held = self._holdings()
                if self._used > limit:
                    self._remove_logs(held, _LOW_MARK * limit)
            owners = held.total.most_common(_MOST_OWNERS_NAMED)
            self._note_excess(held.besides_logs)
            headroom = max(self._limit() - self._used, (1 - _LOW_MARK) * limit)
            self._due_at_room = disk.room(path) - round(headroom)
            self._report(FileUse(used=self._used, budget=self._budget(), by_owner=dict(owners)))
        self._due = started + max(_SHORTEST_PAUSE_S, (time.monotonic() - started) / _TIME_SHARE)

    def look_again(self) -> None:
        self._due = 0

    def admit(self, owner: str, size: int) -> None:
        """Raises an OSError if the owner must not upload so many bytes more."""
        with self._lock:
            if self._used + size > self._budget():
                kept = self._holdings().besides_logs + Counter({owner: size})
                if kept.total() > self._budget() and kept[owner] == max(kept.values()):
                    raise OSError(
                        errno.EDQUOT,
                        f"{owner} would have {format_bytes(kept[owner])} of data and results "
                        f"there, and its log_budget is {format_bytes(self._budget())}",
                    )
            self._used += size

    def _note_excess(self, kept: Counter[str]) -> None:
        """Leaves a note for the workers of the cards, which are other processes."""
        note = self._workspace.path / _EXCESS_NOTE
        if kept.total() <= self._budget():
            note.unlink(missing_ok=True)
            return
        [(owner, size)] = kept.most_common(1)
        text = (
            f"{owner} has {format_bytes(size)} of data and results on {self._host_id.name}, "
            f"whose log_budget is {format_bytes(self._budget())}. Remove ended jobs with `vramq rm`"
        )
        disk.write_if_different(note, 0o600, json.dumps({owner: text}).encode())

    def _budget(self) -> int:
        default = _DEFAULT_BUDGET * disk.size_of(self._workspace.path)
        return self._workspace.log_budget or round(default)

    def _limit(self) -> float:
        """Returns the budget, or less if other things have nearly filled the disk."""
        path = self._workspace.path
        kept_free = max(disk.reserve_of(path), _KEPT_FREE * disk.size_of(path))
        affordable = self._used + disk.room(path) - kept_free
        return min(self._budget(), max(affordable, _LEAST_BUDGET * disk.size_of(path)))

    def _files(self) -> Iterator[_File]:
        for folder in ("logs", "payloads", "scratch"):
            with os.scandir(self._workspace.path / folder) as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        found, key = entry.stat(follow_symlinks=False), entry.name.partition(".")[0]
                        is_log = entry.name.endswith(".log")
                        yield _File(found.st_mtime, key, 512 * found.st_blocks, is_log)
        for snapshot in (self._workspace.path / "snapshots").glob("[!.]*"):
            yield _File(0, snapshot.name, size_of_tree(snapshot), is_log=False)

    def _holdings(self) -> _Holdings:
        held, files = _Holdings(), self._files()
        held.total += self._of_uploads
        held.besides_logs += self._of_uploads
        while batch := list(itertools.islice(files, _BATCH)):
            ids = sorted({job_id_of(file.key) for file in batch if is_token(file.key)})
            owners = dict(self._store.reports.fields(ids, "owner"))
            for file in batch:
                owner = (
                    owners[job_id_of(file.key)]
                    if is_token(file.key)
                    else self._workspace.noted_owner(file.key)
                ) or _NOBODY
                held.total[owner] += file.size
                if file.is_log:
                    held.logs[owner].append(file)
                else:
                    held.besides_logs[owner] += file.size
        return held

    def _remove_logs(self, held: _Holdings, target: float) -> None:
        for logs in held.logs.values():
            logs.sort(reverse=True)
        # Nobody who keeps to an equal share loses a log because of another's payloads.
        share = target / max(1, len(held.total))
        while self._used > target:
            owners = [each for each, logs in held.logs.items() if logs and held.total[each] > share]
            if not owners:
                return
            owner = max(owners, key=held.total.__getitem__)
            log = held.logs[owner].pop()
            if freed := self._cut(log):
                self._unreported.append(log.key)
                held.total[owner] -= freed
                self._used -= freed

    def _cut(self, log: _File) -> int:
        """Removes a log, or most of it while its job runs. Returns the bytes that this frees."""
        path = self._workspace.log(log.key)
        if not exists(self._workspace.spool(log.key)):
            remove(path)
            return log.size
        with contextlib.suppress(FileNotFoundError):
            log_files.cut_in_place(path)
            return max(0, log.size - 512 * os.stat(path).st_blocks)
        return 0

    def _report(self, use: FileUse) -> None:
        last = self._reported
        is_alike = last and math.isclose(use.used, last.used, rel_tol=0.05, abs_tol=1 << 20)
        if self._unreported or not (last and is_alike and [*use.by_owner] == [*last.by_owner]):
            self._store.hosts.note_files(self._host_id, use, self._unreported)
            self._reported, self._unreported = use, []
