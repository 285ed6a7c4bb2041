"""Serves this host's logs and payloads through the relay, and removes those that must go."""

import base64
import itertools
import os
import time

from vramq.broker.host.log_files import read_chunk
from vramq.broker.store.relay import Message
from vramq.gpu_worker.worker import payloads
from vramq.gpu_worker.worker.budget import Budget
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.worker.upload_folders import UploadFolders
from vramq.gpu_worker.workspace import exists, is_token, job_id_of, remove

_LONGEST_PAUSE_S = 3600
_BATCH = 1000


class HostFiles:
    def __init__(self, context: WorkerContext) -> None:
        self._store = context.store
        self._host = context.host_id.name
        self._workspace = context.workspace
        self._uploads = UploadFolders(context)
        self._budget = Budget(context, self._uploads)
        self._expire_at = 0.0

    def answer(self, request: Message) -> Message:
        """Reads or writes one chunk for a client, or for another host."""
        if "payload" in request:
            return payloads.answer(self._workspace, self._budget, request)
        if "outputs" in request:
            return self._uploads.answer(request)
        token = request["log"]
        chunk = (
            read_chunk(self._workspace.log(token), request["offset"]) if is_token(token) else None
        )
        if chunk is None:
            return {}
        return {"data": base64.b64encode(chunk.data).decode(), "next_offset": chunk.next_offset}

    def tidy(self) -> None:
        self._uploads.end_abandoned_fetches()
        self._remove_as_asked()
        self.expire()
        self._budget.enforce()

    def _remove_as_asked(self) -> None:
        """Removes the files of the jobs that people have removed."""
        workspace = self._workspace
        while names := self._store.hosts.files_to_remove(self._host):
            for name in names:
                if is_token(name):
                    self._uploads.remove(job_id_of(name))
                    remove(workspace.log(name))
                    remove(workspace.payload(name))
                elif name.isalnum() and not self._store.jobs.has_blob(name):
                    remove(workspace.payload(name))
                    remove(str(workspace.path / "snapshots" / name))
            self._store.hosts.note_removed(self._host, names)
            self._budget.look_again()

    def expire(self) -> None:
        """Removes the logs, snapshots and payloads that the store no longer knows, when due."""
        if time.monotonic() < self._expire_at:
            return
        keep_s = self._store.jobs.kept_for()
        if keep_s is None:
            return
        self._workspace.create()
        with os.scandir(self._workspace.path / "logs") as entries:
            tokens = (
                entry.name.removesuffix(".log")
                for entry in entries
                if entry.stat().st_mtime < time.time() - keep_s
            )
            while batch := list(itertools.islice(filter(is_token, tokens), _BATCH)):
                states = self._store.jobs.states([job_id_of(token) for token in batch])
                for token, state in zip(batch, states, strict=True):
                    if state is None:
                        remove(self._workspace.log(token))
        for folder in (self._workspace.path / "snapshots").glob("[!.]*"):
            if not self._store.jobs.has_blob(folder.name):
                remove(str(folder))
        self._uploads.expire(keep_s)
        payloads.expire(self._store, self._workspace, keep_s)
        for link in (self._workspace.path / "owners").iterdir():
            file = self._workspace.payload(link.name)
            if not (exists(file) or exists(f"{file}.part") or self._store.jobs.has_blob(link.name)):
                link.unlink()
        self._expire_at = time.monotonic() + min(keep_s / 2, _LONGEST_PAUSE_S)
