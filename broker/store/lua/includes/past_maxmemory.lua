-- Over its maxmemory, Redis refuses a script only if its first write could take memory. This write takes none, so the
-- jobs that were accepted can still run, end, be cancelled and expire.
local first_write = redis.pcall('DEL', keys.NOTHING)
