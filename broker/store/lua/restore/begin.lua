-- Begins to catch up a store that was restored from a backup. No id that was given out since is used again, and no
-- token that was revoked since comes back.
-- ARGV: the last id that may have been given out, random text that names this restore.
--#include basics

local last_id = math.max(redis.call('HGET', keys.META, 'last_id') or 0, ARGV[1])
-- Uptime moves on, so that a job which ends from now on can be told from those that had ended.
write_hash(keys.META, {
  last_id = string.format('%d', last_id), restore_id = ARGV[2],
  restored_uptime = uptime(), uptime_ms = uptime() + 1, uptime_at = now,
})
redis.call('DEL', keys.TOKENS, keys.LEASE, keys.WAITS, keys.DEADLOCK)
