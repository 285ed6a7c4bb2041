"""Starts a job in shared mode, after the steps that read its owner's files.

    python -m vramq.gpu_worker.job.starter START_FILE command|prepare

It already runs as the owner. It unpacks the job's snapshot, or notes which code has changed since
the submission, and then becomes the job's command.
"""

import contextlib
import errno
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import TypedDict

from vramq.broker import sources
from vramq.gpu_worker.job import snapshots
from vramq.gpu_worker.job.supervisor import Launch

LONGEST_CHANGES = 1000
# The daemons cannot remove an owner's snapshots, so each job removes those that are this old.
_SNAPSHOTS_KEPT_S = 90 * 86400
# The supervisor adds the ports when a gang starts, and the launcher adds the rest to each task.
_LATE_VARIABLES = (
    *("MASTER_PORT", "PET_MASTER_PORT", "MASTER_ADDR", "VRAMQ_ROLE"),
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
)


class Start(TypedDict):
    launch: Launch
    root: str
    snapshot: str | None
    copy: str | None
    """The folder into which the snapshot is unpacked."""
    shim: str
    digests: str | None
    changes_file: str


def main(path: str, step: str) -> int:
    start: Start = json.loads(Path(path).read_text())
    try:
        launch = _with_code(start)
        command = (step == "prepare" and launch["prepare"]) or launch["command"]
        late = {name: os.environ[name] for name in _LATE_VARIABLES if name in os.environ}
        # Python ignores these signals, and the command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(command[0], command, launch["env"] | late)
    except OSError as error:
        print(f"vramq cannot start {start['launch']['command'][0]}: {error}", file=sys.stderr)
        return 127 if error.errno == errno.ENOENT else 126


def _with_code(start: Start) -> Launch:
    if start["copy"]:
        copy = Path(start["copy"])
        snapshots.unpack(copy, lambda: start["snapshot"], start["shim"])
        _remove_old_snapshots(copy)
        return snapshots.redirect(start["launch"], start["root"], copy, start["shim"])
    changed = ", ".join(sources.changed(start["root"], start["digests"] or "{}"))
    Path(start["changes_file"]).write_bytes(os.fsencode(changed)[:LONGEST_CHANGES])
    return start["launch"]


def _remove_old_snapshots(in_use: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(in_use)
        for folder in in_use.parent.iterdir():
            if folder.stat().st_mtime < time.time() - _SNAPSHOTS_KEPT_S:
                shutil.rmtree(folder)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
