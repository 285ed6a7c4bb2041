-- Adds what attempts have used to daily totals by owner, host and card model, which outlast the jobs' records.
-- model/usage.py names the totals, and works out the same for attempts that still run.
--#include jobs

-- Redis packs a hash tightly while it has at most this many fields, each of at most 64 bytes.
local ROWS_PER_KEY = 128

-- Notes a change in a member's VRAM. It keeps the MiB-seconds so far, the MiB now, and the time of the change.
local function note_vram(member, vram_mb)
  local mb_s, before_mb, since = unpack(member.vram_use or {0, 0, now})
  member.vram_use = {mb_s + before_mb * math.max(0, now - since) / 1000, vram_mb, now}
end

local function mean_vram_mb(member, start, finish)
  if not member.vram_use or finish <= start then return member.peak_vram_mb end
  local mb_s, last_mb, since = unpack(member.vram_use)
  return math.min((1000 * mb_s + last_mb * math.max(0, finish - since)) / (finish - start), member.peak_vram_mb or 0)
end

-- Returns what a member uses in each second: cards, GiB booked, GiB booked unmeasured, GiB used, and busy and idle cards.
local function rates(member, start, finish)
  local booked_mb, cards = 0, 0
  for _, booking in ipairs(member.bookings) do
    booked_mb, cards = booked_mb + booking.vram_mb, cards + booking.vram_mb / (member.card_mb or booking.vram_mb)
  end
  local used_mb = mean_vram_mb(member, start, finish)
  local percent = member.busy_basis ~= 'assumed' and member.busy_percent or member.usual_busy_percent
  return {
    cards, booked_mb / 1024, used_mb and 0 or booked_mb / 1024, (used_mb or 0) * #member.bookings / 1024,
    percent and cards * percent / 100 or 0, percent and cards * (1 - percent / 100) or 0,
  }
end

local function row_of(job, member)
  local name = table.concat({job.owner, member.host, member.card_model or ''}, '\t')
  local row = redis.call('HGET', keys.USAGE_ROWS, name)
  if row then return tonumber(row) end
  row = redis.call('HLEN', keys.USAGE_ROWS)
  redis.call('HSET', keys.USAGE_ROWS, name, row)
  return row
end

local function add_to_day(day, row, amounts)
  local suffix = string.format('%d:%d', day, math.floor(row / ROWS_PER_KEY))
  local before = redis.call('HGET', keys.USAGE .. suffix, row)
  if not before then redis.call('ZADD', keys.USAGE_DAYS, day, suffix) end
  local next_total = string.gmatch(before or '', '%S+')
  for i, amount in ipairs(amounts) do
    amounts[i] = string.format('%.9g', amount + (next_total() or 0))
  end
  redis.call('HSET', keys.USAGE .. suffix, row, table.concat(amounts, ' '))
end

-- Counts an attempt up to its end. One that goes on after all, when its host returns, is later counted from there.
local function count_usage(job, attempt)
  if not attempt.started_at then return end
  local finish = attempt.finished_at
  for _, member in ipairs(attempt.members) do
    -- A host that is given up may have been dead for weeks.
    local last_seen = member.abandoned and redis.call('HGET', keys.HOST .. member.host, 'last_heartbeat')
    finish = math.min(finish, math.max(attempt.started_at, tonumber(last_seen or finish)))
  end
  local start = math.min(finish, attempt.started_at + (attempt.uncounted_ms or 0))
  local from, is_new = attempt.counted_until or start, not attempt.counted_until
  local offset = tonumber(redis.call('HGET', keys.META, 'day_offset_ms') or 0)
  local function day_of(at) return math.floor((at + offset) / constants.DAY_MS) end
  for rank, member in ipairs(attempt.members) do
    local row, per_second = row_of(job, member), rates(member, start, finish)
    for day = day_of(from), day_of(finish) do
      local midnight = day * constants.DAY_MS - offset
      local seconds = math.max(0, math.min(finish, midnight + constants.DAY_MS) - math.max(from, midnight)) / 1000
      local starts = rank == 1 and attempt.number == 1 and is_new and start >= midnight
      local amounts = {1, starts and 1 or 0, rank == 1 and from < midnight and 1 or 0}
      for i, rate in ipairs(per_second) do
        amounts[i + 3] = rate * seconds
      end
      add_to_day(day, row, amounts)
    end
  end
  attempt.counted_until = math.max(from, finish)
  attempt.counted_as = redis.call('HINCRBY', keys.META, 'attempts_counted', 1)
end
