-- Drop every value and fill token, add or extend a write lock, and tell the lease holders.
-- A lease stays recorded until it is given back or runs out, so that a second writer waits for it too.
-- Three replies for each key: those of revoke().
local token, own = unpack(cmsgpack.unpack(ARGV[2]))
local replies = {}
for i, key in ipairs(KEYS) do
  replies[3 * i - 2], replies[3 * i - 1], replies[3 * i] = revoke(key, own)
  local locks = locks_of(key)
  locks[token] = now + LOCK
  redis.call('HSET', key, 'w', cmsgpack.pack(locks))
  redis.call('PEXPIRE', key, LOCK + DOUBT)
end
return replies
