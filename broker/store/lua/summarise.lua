-- Stores the leader's summary of a long queue.
-- ARGV: leader id, the QueueSummary or nothing if the queue is short.
--#include basics

if not leads(ARGV[1]) then return end
if ARGV[2] == '' then redis.call('DEL', keys.SUMMARY) else redis.call('SET', keys.SUMMARY, ARGV[2]) end
