"""Measures memory at rest, when every job has ended and expired, so that what is left is a leak."""

import re
from collections import defaultdict
from pathlib import Path

from vramq.broker.store import keys

# Allocators keep some of what was freed, and a forked worker slowly copies its agent's pages.
PROCESS_SLACK_KB = 4096
# Redis loads scripts, and makes tables for each command, when they are first used after a restart.
REDIS_SLACK_KB = 2048
# In the full run, this is less than a byte for each job.
KEYS_SLACK_KB = 8
# These keys have a cap or an expiry, but take longer than a run to level off.
SIZES = """local lasting, bounded = 0, 0
for _, key in ipairs(redis.call('KEYS', '*')) do
  local size = redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0)
  local expires = redis.call('PTTL', key) >= 0 or redis.call('ZSCORE', ARGV[2], key)
  if key == ARGV[1] or key == ARGV[2] or expires then bounded = bounded + size
  else lasting = lasting + size end
end
return {lasting, bounded}"""


class Memory:
    def __init__(self, store):
        self._connection = store.connection
        self._kb = defaultdict(list)
        self._slack_kb = {}
        self._pids = {}

    def measure(self, pids):
        # Lua's heap swings by megabytes between its collections, and scripts can keep nothing in
        # it. The flush empties it, and also drops the scripts' texts, which are counted again.
        sizes = "EVAL", SIZES, 0, keys.EVENTS, keys.EXPIRING
        reads = [sizes, ("INFO", "memory"), ("SCRIPT FLUSH", "SYNC"), ("INFO", "memory")]
        (lasting, bounded), before, _, info = self._connection.commands(reads)
        buffers = info["mem_clients_normal"] + info["mem_aof_buffer"]
        used = info["used_memory"] + before["used_memory_scripts"]
        self._note("Redis, less Lua's heap", used, None)
        self._note("  capped or expiring keys", bounded, None)
        self._note("  lasting keys", lasting, KEYS_SLACK_KB)
        self._note("  the rest, less buffers", used - bounded - lasting - buffers, REDIS_SLACK_KB)
        for name, pid in pids.items():
            assert self._pids.setdefault(name, pid) == pid, f"The {name} died by itself."
            self._note(name, _anonymous_pss(pid), PROCESS_SLACK_KB)

    def table(self):
        return "\n".join(
            f"{name:26}" + "".join(f"{kb:7}" for kb in series) for name, series in self._kb.items()
        )

    def check(self):
        """The first third of each series is its warm-up."""
        growth = {name: kb[-1] - kb[(len(kb) - 1) // 3] for name, kb in self._kb.items()}
        leaks = {name: growth[name] for name, kb in self._slack_kb.items() if growth[name] > kb}
        assert not leaks, f"These grew by so many KiB: {leaks}"

    def _note(self, name, size, slack_kb):
        self._kb[name].append(size // 1024)
        if slack_kb:
            self._slack_kb[name] = slack_kb


def _anonymous_pss(pid):
    """The share of mapped files is left out, since it moves with whatever else runs Python."""
    text = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * int(re.search(r"Pss_Anon: +(\d+)", text)[1])
