"""Prepares each Python of a job for its snapshot and its booking.

Python imports this by itself, from PYTHONPATH. The files of this folder run under the job's
interpreter, so they use only the standard library, as of Python 3.8.
"""

import os
import sys
from importlib import import_module, machinery, util

_SHIM_FOLDER = "/gpu_worker/job/shim"


def _run_shadowed_sitecustomize() -> None:
    # The shim of another release may be on the path too, and would run this one again.
    folders = [folder for folder in sys.path if not folder.endswith(_SHIM_FOLDER)]
    spec = machinery.PathFinder.find_spec("sitecustomize", folders)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


if os.environ.get("VRAMQ_ROOT") and os.environ.get("VRAMQ_SNAPSHOT"):
    import_module("_vramq_snapshot").install()
if os.environ.get("VRAMQ_TORCH_FRACTION"):
    import_module("_vramq_torch").install()
_run_shadowed_sitecustomize()
