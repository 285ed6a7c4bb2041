"""Starts descendants that are hard to end, notes all their pids in a file, and stays."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

pids = [os.getpid()]
# An orphan in a session of its own, a child with no environment, and one that ignores SIGTERM.
orphan = ["setsid", "sh", "-c", "sleep 600 > /dev/null & echo $!"]
pids.append(int(subprocess.check_output(orphan)))
pids.append(subprocess.Popen(["/bin/sleep", "600"], env={}).pid)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pids.append(subprocess.Popen(["sleep", "600"]).pid)
signal.signal(signal.SIGTERM, signal.SIG_DFL)

Path(sys.argv[1] + ".draft").write_text(" ".join(map(str, pids)))
os.rename(sys.argv[1] + ".draft", sys.argv[1])
if "--leave" not in sys.argv:
    time.sleep(600)
