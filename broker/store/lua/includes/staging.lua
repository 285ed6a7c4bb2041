-- A staged submission is one hash, so its chunks and the large blobs that they refer to last exactly as long as each
-- other. It has each chunk under its number, each blob under `blob:DIGEST`, and the number of its chunks in `left`.
-- Once it is committed, every chunk below `next` has been admitted.

-- Keeps the blobs that are in ARGV from that position on, as pairs of a digest and a text.
local function stage_blobs(submission, first)
  for i = first, #ARGV, 2 do
    redis.call('HSET', keys.STAGED .. submission, 'blob:' .. ARGV[i], ARGV[i + 1])
  end
end
