-- This check starts every script but `open`, so that an old daemon cannot damage an upgraded store.
if tonumber(redis.call('HGET', keys.META, 'format') or 0) > keys.FORMAT then
  return redis.error_reply('NEWERFORMAT')
end
