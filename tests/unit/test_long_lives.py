"""What keeps the memory of a daemon level."""

import gc
import platform
import subprocess
import sys
import weakref

import pytest
from kombu import Connection
from kombu.asynchronous import Hub

from vramq.gpu_worker.worker.main import _forget_connections

COUNT_ARENAS = """
import ctypes, threading
from vramq.commands import roles

roles._run_for_long()
thread = threading.Thread(target=bytearray, args=[4096])
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has arenas.")
def test_a_daemons_threads_share_one_arena():
    done = subprocess.run([sys.executable, "-c", COUNT_ARENAS], capture_output=True, text=True)
    assert done.stderr.count("Arena ") == 1, done.stderr


def test_a_worker_frees_the_transport_of_a_lost_connection():
    hub = Hub()
    hub.on_close.add(_forget_connections)
    transport = Connection("redis://").create_transport()
    transport.register_with_event_loop(transport, hub)
    lost = weakref.ref(transport)
    # This makes it as old as a real one.
    gc.collect()
    del transport
    hub.reset()
    assert lost() is None
    hub.close()
