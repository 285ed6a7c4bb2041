"""What shared mode costs, and what one user's flood costs another. It needs root."""

import contextlib
import os
import subprocess
import sys
from statistics import median

from benchmarks import stack
from benchmarks.stack import row
from tests.support.machine import Machine
from tests.support.site import ROOT

TURNS = 9
START = f"import sys, time, vramq; sys.path.append({str(ROOT)!r}); client = vramq.Client()\n"
JOBS_RATE = """
start = time.perf_counter()
client.wait(client.submit_many([{'command': ['true'], 'vram': '6G'}] * 500))
print(500 / (time.perf_counter() - start))
"""
CALLS_RATE = """
from benchmarks.no_op import no_op
for _ in range(3):
    start = time.perf_counter()
    list(client.map(no_op, range(500), vram='1G', idle='5s'))
print(500 / (time.perf_counter() - start))
"""
RATES = {"`true` jobs": JOBS_RATE, "Warm calls": CALLS_RATE}
LATENCY = """
from statistics import median
def once():
    start = time.perf_counter()
    client.submit(['true'], vram='1G').wait()
    return 1000 * (time.perf_counter() - start)
print(median(once() for _ in range(30)))
"""
FLOOD = """
import socket, threading
request = b'GET /v1/jobs/1 HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n'
def flood():
    while True:
        with socket.socket(socket.AF_UNIX) as api:
            try:
                api.connect('/var/lib/vramq/api.sock')
                while api.send(request) and api.recv(1 << 16):
                    pass
            except OSError:
                pass
for _ in range(8):
    threading.Thread(target=flood, daemon=True).start()
print(flush=True)
time.sleep(120)
"""


def main():
    with stack.running() as site, contextlib.closing(Machine()) as lab:
        lab.up()
        for measure, code in RATES.items():
            pairs = [
                (float(lab.ada.python(START + code)), personal(site, code)) for _ in range(TURNS)
            ]
            shared, own = map(median, zip(*pairs, strict=True))
            ratio = median(first / second for first, second in pairs)
            row(measure, f"{shared:.0f} against {own:.0f} a second: {ratio:.2f}x", "at least 0.7x")
        quiet_ms = float(lab.ada.python(START + LATENCY))
        lab.bob.spawn(sys.executable, "-B", "-c", START + FLOOD).stdout.readline()
        flooded_ms = float(lab.ada.python(START + LATENCY))
        row("A job's round trip", f"{quiet_ms:.0f} ms, and {flooded_ms:.0f} ms in a flood", "none")


def personal(site, code):
    command = [sys.executable, "-c", START + code]
    return float(subprocess.check_output(command, env=os.environ | site.variables))


if __name__ == "__main__":
    main()
