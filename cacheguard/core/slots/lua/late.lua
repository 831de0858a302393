-- When slots were last invalidated only after their write's COMMIT. KEYS[1] is the log. Its fields "l<bucket>"
-- hold those times, so they are lost only with the log, and its epoch says since when they are complete.
-- Notes the present time for the buckets, or replies with how many microseconds ago the latest of theirs was.
local must_note, buckets = unpack(cmsgpack.unpack(ARGV[2]))
local present = clock[1] * 1000000 + clock[2]
ask('HDEL', KEYS[1], '')  -- a script that starts with a delete may go on writing when Redis is full
local seconds, microseconds = string.match((open_log(KEYS[1])), '(%d+)%.(%d+)$')
local latest = seconds * 1000000 + microseconds
for _, bucket in ipairs(buckets) do
  if must_note then
    redis.call('HSET', KEYS[1], 'l' .. bucket, string.format('%.0f', present))
  else
    latest = math.max(latest, tonumber(redis.call('HGET', KEYS[1], 'l' .. bucket)) or 0)
  end
end
return present - latest
