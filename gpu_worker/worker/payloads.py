"""Keeps this host's payload files, and passes payloads to and from an Executor's jobs.

The file of a call's arguments is named by the digest of its blob in the store, and that of a result
by its member's token. Each stays for as long as the store knows that blob or job.
"""

import base64
import contextlib
import fcntl
import json
import os
import re
import secrets
import time
from pathlib import Path

from vramq.broker.errors import OutageError
from vramq.broker.host import disk
from vramq.broker.model.specs import LARGEST_INLINE_PAYLOAD, PAYLOAD_CHUNK_BYTES, Payload
from vramq.broker.store import Store
from vramq.broker.store.members import Claim
from vramq.broker.store.relay import Message
from vramq.gpu_worker.worker.budget import Budget, check_may_add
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
# This has the mtime of each file that the store does not know, and when that was first seen.
_unclaimed: dict[Path, tuple[int, float]] = {}


def answer(workspace: Workspace, budget: Budget, request: Message) -> Message:
    if not re.fullmatch("[0-9a-f-]+", request["payload"]):
        return {}
    path, offset = workspace.payload(request["payload"]), request["offset"]
    try:
        if "data" in request:
            if not (exists(path) or exists(f"{path}.part")):
                disk.require_room(workspace.path, request["size"])
                budget.admit(request["owner"], request["size"])
                workspace.note_owner(request["payload"], request["owner"])
            return {
                "size": _write(path, request["size"], offset, base64.b64decode(request["data"]))
            }
        with disk.open_regular(path) as file:
            return {
                "data": base64.b64encode(
                    os.pread(file.fileno(), PAYLOAD_CHUNK_BYTES, offset)
                ).decode()
            }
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
    with open(draft, "ab", buffering=0) as file:
        try:
            _append(file.fileno(), data[: size - offset], size)
        except OSError:
            remove(draft)
            raise
        if size_of(draft) < size:
            return size_of(draft)
        os.fsync(file.fileno())
    os.rename(draft, path)
    return size


def _append(fd: int, chunk: bytes, size: int) -> None:
    """Adds a chunk to the draft of a file of that size, unless the rest would not fit."""
    try:
        disk.require_room(fd, size - os.fstat(fd).st_size)
        disk.write(fd, chunk)
    except disk.NoRoomError:
        raise disk.NoRoomError(size) from None


def deliver(context: WorkerContext, claim: Claim) -> str | None:
    """Gives a member its call's payloads, and returns the path of its upload. Raises JobError.

    Large ones are hard links, so all jobs share one copy. In shared mode, the owner must read
    that copy but not change it. So any account that knows a link's random name may read it. The
    names are only in the member's own files and environment, in a folder that nobody can list.
    """
    workspace, token = context.workspace, claim.member.token
    # A job that has its folder here goes on with the work that is in it.
    if not exists(workspace.upload_folder(claim.job)):
        check_may_add(workspace, claim.owner)
    folder = workspace.scratch(token, "payloads")
    remove(folder)
    os.mkdir(folder)
    os.chmod(folder, 0o711)

    def place(digest: str) -> str:
        _place(context, claim.owner, digest, path := f"{folder}/{secrets.token_hex(16)}")
        os.chmod(path, 0o444)
        return path

    if paths := [*map(place, claim.payloads)]:
        arguments = workspace.scratch(token, "arguments")
        Path(arguments).touch(0o600)
        disk.write_scratch(arguments, json.dumps(paths).encode())
    return claim.upload and place(claim.upload)


def _place(context: WorkerContext, owner: str, digest: str, target: str) -> None:
    payload = Payload.loads(context.store.jobs.blob(digest) or "")
    if payload.host is None:
        disk.write_scratch(target, base64.b64decode(payload.data or ""))
        return
    path = context.workspace.payload(digest)
    if not exists(path):
        context.workspace.note_owner(digest, owner)
        _fetch(context, payload.host, digest, payload.size)
    os.link(path, target)


def _fetch(context: WorkerContext, host: str, digest: str, size: int) -> None:
    """Makes a copy on this host. Other workers wait for it, since their drafts might not fit."""
    path = context.workspace.payload(digest)
    draft = f"{path}.fetched"
    with open(context.workspace.path / "fetch.lock", "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if exists(path):
            return
        try:
            with open(draft, "wb", buffering=0) as file:
                while (offset := file.tell()) < size:
                    if context.closing.is_set():
                        raise OutageError("The worker is stopping.")
                    chunk = context.store.relay.read_payload(host, digest, offset)
                    _append(file.fileno(), base64.b64decode(chunk), size)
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
    if size_of(written) > LARGEST_INLINE_PAYLOAD:
        with disk.open_regular(written) as file:
            os.fsync(file.fileno())
        os.rename(written, kept)
    if size := size_of(kept):
        return Payload(size=size, host=context.host_id.name, key=token).dumps().encode()
    data = read_end(written, LARGEST_INLINE_PAYLOAD)
    return data and Payload(size=len(data), data=base64.b64encode(data).decode()).dumps().encode()


def expire(store: Store, workspace: Workspace, keep_s: float) -> None:
    """Removes the files that the store does not know. The wall clock has no say, as it may step."""
    earlier, now = _unclaimed.copy(), time.monotonic()
    _unclaimed.clear()
    for path in (workspace.path / "payloads").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if is_token(path.name):
                if store.jobs.states([job_id_of(path.name)]) == [None]:
                    remove(str(path))
            elif not store.jobs.has_blob(path.name):
                mtime = path.stat().st_mtime_ns
                earlier_mtime, since = earlier.get(path, (None, now))
                # An upload changes the mtime, even of a file that is whole.
                if mtime != earlier_mtime:
                    since = now
                if now - since > min(keep_s, _UNCLAIMED_KEPT_S):
                    remove(str(path))
                else:
                    _unclaimed[path] = mtime, since
