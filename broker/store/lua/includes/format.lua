-- Heads every script but `open`, so that a daemon left running cannot spoil an upgraded store.
if tonumber(redis.call('HGET', keys.META, 'format') or 0) > keys.FORMAT then
  return redis.error_reply('NEWERFORMAT')
end
