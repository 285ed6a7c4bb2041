-- A job that keeps its work runs in turns, each of which is an attempt.
--#include attempts

local MOST_TURNS = 200
local MOST_FRUITLESS_TURNS = 3

local function keeps_work(job)
  return job.resumable or job.requeues
end

-- Adds an ended attempt to the job's run time. An abandoned attempt that comes back ends twice, and counts once.
local function add_turn(job, attempt)
  attempt.ran_before_ms = attempt.ran_before_ms or tonumber(job.ran_ms) or 0
  update_job(job, {ran_ms = string.format('%d', attempt.ran_before_ms + run_time(attempt, attempt.finished_at))})
end

-- Counts a turn that reached its time limit. Returns why the job gets no other, or nil.
local function why_no_next_turn(job)
  local progress, best = tonumber(job.progress), tonumber(job.best_progress)
  -- A full bar is from loading the model or the like, and says nothing of the work.
  if progress == 1 then progress = nil end
  -- Progress that fell during the turn is a bar for each epoch, which cannot be compared with the last turn's.
  if progress and (not best or progress > best or job.progress_fell) then
    update_job(job, {best_progress = job.progress, fruitless_turns = false})
  elseif progress then
    update_job(job, {fruitless_turns = (job.fruitless_turns or 0) + 1})
  end
  if tonumber(job.fruitless_turns or 0) >= MOST_FRUITLESS_TURNS then
    return 'made no progress in ' .. MOST_FRUITLESS_TURNS .. ' turns. Check that it saves its work, and resumes from it'
  elseif tonumber(job.turns or 0) + 1 >= MOST_TURNS then
    return 'has had ' .. MOST_TURNS .. ' turns. `vramq retry` gives it as many again'
  end
end
