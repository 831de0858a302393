-- Drop and revoke again, since the lock may have been lost, and remove the caller's own lock.
-- Three replies for each key: those of revoke().
local token, own = unpack(cmsgpack.unpack(ARGV[2]))
local replies = {}
for i, key in ipairs(KEYS) do
  replies[3 * i - 2], replies[3 * i - 1], replies[3 * i] = revoke(key, own)
  local locks = locks_of(key)
  -- The writer dropped its own copies once it held the lock, and no lease is granted under a live lock.
  if locks[token] and locks[token] > now then redis.call('HDEL', key, 'l' .. own) end
  locks[token] = nil
  if next(locks) then redis.call('HSET', key, 'w', cmsgpack.pack(locks)) else redis.call('HDEL', key, 'w') end
  redis.call('PEXPIRE', key, next(locks) and LOCK + DOUBT or LEASE)
end
return replies
