"""The key layout, written once. Lua says `keys.JOB .. id`, and the loader fills in the name.

A key that ends in a colon takes a suffix, which its comment names before the semicolon. An owner in
a suffix or a field is an `Owner.key`.
"""

FORMAT = 2
"""The store's format. Raise it, with a migration, if an earlier release would misread a change."""

PREFIX = "vramq:"

META = PREFIX + "meta"  # hash: format, uuid, shared, uptime, last ids, reservations, the policy
LEASE = PREFIX + "lease"  # string, expiring: the leading scheduler's id
SETTINGS_MISMATCH = PREFIX + "mismatch"  # string, expiring: the settings in which a spare differs
WAKE = PREFIX + "wake"  # list: holds one item when the scheduler has work
EVENTS = PREFIX + "events"  # stream: job, state, from
TALLIES = PREFIX + "tallies"  # hash: counts that only grow. See reports.py
INTERNAL_ERRORS = PREFIX + "errors"  # sorted set, expiring: sentences, by when they last happened
EXPIRING = PREFIX + "expiring"  # sorted set: keys, by the uptime at which they are removed
ANSWER = PREFIX + "answer:"  # id of a call; string, expiring: what its script answered
MIGRATING = PREFIX + "migrating"  # sorted set: the ids that a migration has yet to convert
NOTHING = PREFIX + "nothing"  # never exists. See past_maxmemory.lua
CELERY = PREFIX + "celery:"  # queue name; list of wake-up messages. Celery's keys share the prefix

JOB = PREFIX + "job:"  # id; hash: all that changes, with `attempt:N` as JSON
SPEC = PREFIX + "spec:"  # id; string: the Spec
RESULT = PREFIX + "result:"  # id; string: what a call returned, or its Payload
TAIL = PREFIX + "tail:"  # id; hash: member token → the end of its log
CURVES = PREFIX + "curves:"  # id; string: the History of its figures
HISTORY = PREFIX + "history:"  # id; string: a line of time and MiB for each change of its VRAM
BLOB = PREFIX + "blob:"  # digest; string: what many jobs share. See BLOB_FIELDS in Lua
BLOB_USERS = PREFIX + "blob-users"  # hash: digest → number of jobs

STATE = PREFIX + "state:"  # state; sorted set of ids, by id, or by end time once final
ENDED = PREFIX + "ended"  # sorted set: ids, by the uptime at which they ended
SINGLES = PREFIX + "singles:"  # state; like STATE, without the jobs of sweeps
REQUEUED = PREFIX + "requeued"  # set: the queued jobs that have had an attempt
GROUP = PREFIX + "group:"  # owner, newline, group; sorted set of ids
SWEEP = PREFIX + "sweep:"  # owner, newline, group; hash: state → number of jobs
SWEEPS = PREFIX + "sweeps"  # sorted set: owner, newline, group, by end time, or infinity if live
DATED = PREFIX + "dated:"  # live, met or missed; set of the ids that have a deadline
KEYED = PREFIX + "keyed"  # hash: owner, newline, --key → id
LAST = PREFIX + "last"  # hash: owner → id
UIDS = PREFIX + "uids"  # hash: in shared mode, a name → the uid that last submitted under it

READY = PREFIX + "ready:"  # set name (see ready.lua); sorted set of ids that may start
READY_SETS = PREFIX + "ready-sets"  # set: the ready sets that hold a job
SUMMARY = PREFIX + "summary"  # string: the QueueSummary of a long queue, void without a leader
UNEVEN_SETS = PREFIX + "uneven-sets"  # set: ready sets with a job whose wait began after submission
CAPS = PREFIX + "caps"  # hash: owner, newline, group → its latest --max-running
SLOTS = PREFIX + "slots:"  # owner, newline, group; set of the ids let through under --max-running
THROTTLED = PREFIX + "throttled:"  # owner, newline, group; sorted set of ids that wait for a slot
GATE = PREFIX + "gate:"  # id of a gate; hash: see gates.lua
GATED = PREFIX + "gated:"  # id of a gate; sorted set of the ids that wait at it
WATCHERS = PREFIX + "watchers:"  # id, id:start or a cascade's name; set: gates that wait for it
WAITS = PREFIX + "waits"  # sorted set, expiring: member token, space, the id that it waits for
DEADLOCK = PREFIX + "deadlock"  # string, expiring: the Deadlock that the scheduler last found
TIMERS = PREFIX + "timers"  # sorted set: timers by time of day. See fire_timers.lua
DELAYS = PREFIX + "delays"  # sorted set: timers by uptime
CHANGED_SETS = PREFIX + "changed-sets"  # set: ready sets that the leader must read again
CHANGED_KINDS = PREFIX + "changed-kinds"  # set: digests of kinds that have new estimates
CHANGED_HOSTS = PREFIX + "changed-hosts"  # set: hosts that the leader must read again

PEAKS = PREFIX + "peaks:"  # digest of a kind; list, expiring: its latest VRAM peaks
RUN_TIME = PREFIX + "run-time:"  # digest of a kind, or `all`; hash, expiring: see estimates.lua
STARTS = PREFIX + "starts"  # hash: owner → its recent starts, and when they were counted
LIMIT_RATIOS = PREFIX + "overruns"  # hash: owner → what their jobs need, over their limits
FAILURES = PREFIX + "failures:"  # card UUID; hash, expiring: job → 1 once it completed elsewhere
WITNESS = PREFIX + "witness:"  # digest of a shape; hash, expiring: see suspects.lua

USAGE = PREFIX + "usage:"  # day, colon, part; hash: row number → totals. See usage.lua
USAGE_DAYS = PREFIX + "usage-days"  # sorted set: the suffixes of USAGE, by day
USAGE_ROWS = PREFIX + "usage-rows"  # hash: owner, tab, host, tab, card model → row number

STAGED = PREFIX + "staged:"  # submission id; hash: see staging.lua. Expires uncommitted
STAGED_PARTS = PREFIX + "parts:"  # submission id; hash: part → its chunks and jobs. Likewise
ADMITTING = PREFIX + "committed"  # set: ids of committed submissions with chunks left
RECEIPT = PREFIX + "receipt:"  # submission id; hash, expiring: chunk number → ids, first_id

POOL = PREFIX + "pool:"  # digest of a warm function's job; hash: see pools.lua
WARM_PROCESSES = PREFIX + "warm-processes:"  # pool; hash: job id → the call that it runs, or ''
CALLS = PREFIX + "calls:"  # pool; list of the ids of the calls that wait
CALL = PREFIX + "call:"  # id of a client, dash, number; hash: pool, and while live its arguments
REPLIES = PREFIX + "replies:"  # id of a client; stream, expiring: call, outcome

OUTBOX = (
    PREFIX + "outbox"
)  # sorted set: the subjects of messages, by the uptime at which they are due
DELIVERY = PREFIX + "delivery:"  # subject; string, expiring: what became of its message
RECEIVERS = PREFIX + "receivers"  # hash: digest of an address → its pause, or its sender's lease

TOKENS = PREFIX + "tokens"  # hash: id → an API token's record, and the hash of its secret
AUDIT = PREFIX + "audit"  # list, capped: what admins have done

HOSTS = PREFIX + "hosts"  # set of names
HOST = PREFIX + "host:"  # name; hash: inventory, reading, status, identity, times
HEARTBEATS = PREFIX + "heartbeats"  # sorted set: hosts that are not offline, by last sign of life
CARDS = PREFIX + "cards"  # hash: card UUID → the host that last registered it
CAPACITY = PREFIX + "capacity:"  # name; hash: card UUID, jobs, millicores, mem_mb → amount
BOOKED = PREFIX + "booked:"  # name; hash: the same amounts as booked, and `port:N`
MEMBERS = PREFIX + "members:"  # name; hash: token → Assignment, until the member ends
REMOVED = PREFIX + "removed:"  # name; set: the tokens and digests whose files the host must remove
RENAMED = PREFIX + "renamed"  # hash: a host's earlier name → its name now
AWAITED = PREFIX + "awaited"  # set: the hosts that have not reported since a restore

RELAY = PREFIX + "relay:"  # store UUID, colon, host or reader; a channel for logs and payloads
