-- End the fill of the slot KEYS[1] if the token ARGV[1] is still its own, and store ARGV[2] at the plain key KEYS[2].
-- ARGV[3] is the lifetime (0: none). Without them, this only gives the token up.
-- Clients that revoke no tokens may share the key, so it must also still hold what the caller saw: ARGV[4] is its SHA-1.
if string.match(ask('HGET', KEYS[1], 't') or '', '^%S+') ~= ARGV[1] then return 0 end
local stored = 0
if ARGV[2] and redis.sha1hex(redis.call('MGET', KEYS[2])[1] or '') == ARGV[4] then
  local life = ARGV[3] == '0' and {} or {'PX', ARGV[3]}
  -- No delete comes before this write, so a full Redis refuses it.
  if redis.pcall('SET', KEYS[2], ARGV[2], unpack(life)).ok then stored = 1 end
end
revoke(KEYS[1])
return stored
