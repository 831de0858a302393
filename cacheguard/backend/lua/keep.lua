-- Give up the fill token ARGV[1] if KEYS[1] still holds it, and then store ARGV[2], if given, at KEYS[2].
-- ARGV[3] is the value's lifetime in milliseconds, or 0 for none.
-- Clients that revoke no tokens may share the key, so it must also still hold what the caller saw: ARGV[4] is its SHA-1.
if redis.pcall('GET', KEYS[1]) ~= ARGV[1] then return 0 end
local stored = 0
if ARGV[2] and redis.sha1hex(redis.call('MGET', KEYS[2])[1] or '') == ARGV[4] then
  local life = ARGV[3] == '0' and {} or {'PX', ARGV[3]}
  -- No delete comes before this write, so a full Redis refuses it.
  if redis.pcall('SET', KEYS[2], ARGV[2], unpack(life)).ok then stored = 1 end
end
redis.call('DEL', KEYS[1])
return stored
