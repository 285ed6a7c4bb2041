-- Fails if Redis refuses writes, and changes nothing otherwise.
redis.call('HSETNX', keys.META, 'format', keys.FORMAT)
