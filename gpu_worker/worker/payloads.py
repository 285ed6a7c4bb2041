"""Keeps this host's payload files, and passes payloads to and from an Executor's jobs.

The file of a call's arguments is named by the digest of its blob in the store, and that of a result
by its member's token. Each stays for as long as the store knows that blob or job.
"""

import base64
import contextlib
import os
import re
import shutil
import threading
import time
from typing import BinaryIO

from vramq.broker import disk
from vramq.broker.errors import JobError, OutageError
from vramq.broker.jobs import Outcome
from vramq.broker.payloads import CHUNK_BYTES, LARGEST_INLINE, Payload
from vramq.broker.store import Store
from vramq.broker.store.members import Claim
from vramq.broker.store.payloads import Message
from vramq.gpu_worker.worker.context import WorkerContext
from vramq.gpu_worker.workspace import (
    Workspace,
    exists,
    is_token,
    job_id_of,
    read_end,
    remove,
    size_of,
)

# The rest of a submission is uploaded before the store learns of its first file.
_UNCLAIMED_KEPT_S = 86400
# A fetch takes two of the worker's few connections, and the next job may need the same file.
_fetching = threading.Lock()


def answer(workspace: Workspace, request: Message) -> Message:
    """Reads or writes one chunk for a client, or for another host."""
    if not re.fullmatch("[0-9a-f-]+", request["name"]):
        return {}
    path, offset = workspace.payload(request["name"]), request["offset"]
    try:
        if "data" in request:
            return {
                "size": _write(path, request["size"], offset, base64.b64decode(request["data"]))
            }
        with disk.open_regular(path) as file:
            return {"data": base64.b64encode(os.pread(file.fileno(), CHUNK_BYTES, offset)).decode()}
    except OSError as error:
        return {"error": error.strerror}


def _write(path: str, size: int, offset: int, data: bytes) -> int:
    """Appends a chunk if it is the next one. Returns the offset of the chunk that is needed now."""
    if exists(path):
        os.utime(path)
        return size
    draft = f"{path}.part"
    if offset != size_of(draft):
        return size_of(draft)
    # A full disk would stop every job on the host.
    if shutil.disk_usage(os.path.dirname(path)).free < 2 * size:
        raise OSError(0, "its disk is too full")
    with open(draft, "ab") as file:
        file.write(data[: size - offset])
        file.flush()
        if file.tell() < size:
            return file.tell()
        os.fsync(file.fileno())
    os.rename(draft, path)
    return size


def deliver(context: WorkerContext, claim: Claim) -> Outcome | None:
    """Writes a call's payloads to its member's scratch file. Returns an outcome if one is gone."""
    try:
        with open(context.workspace.scratch(claim.member.token, "arguments"), "wb") as file:
            for digest in claim.payloads:
                _copy(context, digest, file)
    except JobError as error:
        return Outcome(cause="unstartable", exit_code=126, reason=str(error).rstrip("."))
    return None


def _copy(context: WorkerContext, digest: str, target: BinaryIO) -> None:
    payload = Payload.loads(context.store.jobs.blob(digest) or "")
    if payload.host is None:
        target.write(base64.b64decode(payload.data or ""))
        return
    path = context.workspace.payload(digest)
    if not exists(path):
        with _fetching:
            _fetch(context, payload.host, digest, payload.size)
    with disk.open_regular(path) as source:
        shutil.copyfileobj(source, target)


def _fetch(context: WorkerContext, host: str, digest: str, size: int) -> None:
    """Makes a copy on this host. Other workers may do so too, so each has a draft of its own."""
    path = context.workspace.payload(digest)
    draft = f"{path}.{os.getpid()}"
    try:
        with open(draft, "wb") as file:
            while file.tell() < size:
                if exists(path):
                    return
                if context.closing.is_set():
                    raise OutageError("The worker is stopping.")
                file.write(base64.b64decode(context.store.payloads.read(host, digest, file.tell())))
            file.flush()
            os.fsync(file.fileno())
        os.rename(draft, path)
    finally:
        remove(draft)


def collect(context: WorkerContext, token: str) -> bytes:
    """Returns the Payload of what a call returned or raised, or nothing. It is safe to repeat."""
    workspace = context.workspace
    if not exists(workspace.scratch(token, "arguments")):
        return b""
    written, kept = workspace.scratch(token, "pickle"), workspace.payload(token)
    if size_of(written) > LARGEST_INLINE:
        with disk.open_regular(written) as file:
            os.fsync(file.fileno())
        os.rename(written, kept)
    if size := size_of(kept):
        return Payload(size=size, host=context.host_id.name, key=token).dumps().encode()
    data = read_end(written, LARGEST_INLINE)
    return data and Payload(size=len(data), data=base64.b64encode(data).decode()).dumps().encode()


def expire(store: Store, workspace: Workspace, keep_s: float) -> None:
    for path in (workspace.path / "payloads").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime > time.time() - min(keep_s, _UNCLAIMED_KEPT_S):
                continue
            if is_token(path.name):
                is_needed = store.jobs.states([job_id_of(path.name)]) != [None]
            else:
                is_needed = store.jobs.has_blob(path.name)
            if not is_needed:
                remove(str(path))
