-- Keeps one chunk of a large submission until it is committed, or until nothing has been staged for an hour.
-- ARGV: submission id, chunk number (from 2), chunk, the name and the counts of the part that it belongs to, then
-- its large blobs. Returns nil; 'gap' if an earlier chunk is missing; or 'other' if the part came before with other counts.
--#include basics
--#include staging

local submission, number, chunk, part, counts = unpack(ARGV, 1, 5)
local staged, parts = keys.STAGED .. submission, keys.STAGED_PARTS .. submission
if redis.call('EXISTS', keys.RECEIPT .. submission) == 1 then return end
if tonumber(number) > (redis.call('HGET', staged, 'left') or 0) + 2 then return 'gap' end
redis.call('HSETNX', parts, part, counts)
if redis.call('HGET', parts, part) ~= counts then return 'other' end
stage_blobs(submission, 6)
redis.call('HINCRBY', staged, 'left', redis.call('HSET', staged, number, chunk))
expire_after(staged, 3600000)
expire_after(parts, 3600000)
