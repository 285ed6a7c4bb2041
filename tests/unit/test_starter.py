import base64
import io
import json
import os
import subprocess
import sys
import zipfile

from vramq.gpu_worker.job import starter


def test_an_old_snapshot_is_removed_only_once_no_member_uses_it(tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("train.py", "")

    def start(name):
        start = starter.Start(
            launch={"command": ["true"], "env": {"PATH": os.defpath}, "log": os.devnull},
            root=str(tmp_path),
            snapshot=base64.b64encode(packed.getvalue()).decode(),
            copy=str(tmp_path / "snapshots" / name),
            shim="shim",
        )
        (path := tmp_path / f"{name}.start").write_text(json.dumps(start))
        subprocess.run([sys.executable, "-m", starter.__name__, path, "command"], check=True)
        return path

    start("running")
    start("ended").unlink()
    for name in ("running", "ended"):
        # They look like this after the clock has stepped ahead.
        os.utime(tmp_path / "snapshots" / name, (0, 0))
    start("new")
    kept = {path.parent.name for path in tmp_path.glob("snapshots/*/train.py")}
    assert kept == {"running", "new"}
