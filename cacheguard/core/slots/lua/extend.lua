-- Extend the lock ARGV[2]. Replies with the fewest locks that one of the slots has, or with 0 if this one is
-- not live on them all. While it is, none of them has had a value or a new holder.
ask('HDEL', KEYS[1], 'n')  -- a script that starts with a delete may go on writing when Redis is full
local fewest = math.huge
for _, key in ipairs(KEYS) do
  local locks, count = locks_of(key), 0
  if (locks[ARGV[2]] or 0) <= now then return 0 end
  locks[ARGV[2]] = new_deadline()
  redis.call('HSET', key, 'w', cmsgpack.pack(locks))
  cover(key, LOCK + DOUBT)
  for _, deadline in pairs(locks) do count = count + (deadline > now and 1 or 0) end
  fewest = math.min(fewest, count)
end
return fewest
