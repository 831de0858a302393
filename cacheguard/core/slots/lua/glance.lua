-- Read rows on a replica, and change nothing. The keys are the fleet's state, the generations, and the rows.
-- Replies when the latest audit that this replica has heard of began: it has every write committed before then.
-- Then each row, or nil where only the primary can answer. `primary` is the identity that the caller trusts.
local primary, database, variant, generations = unpack(cmsgpack.unpack(ARGV[2]))

local function lasting(key, name, stamp)
  local _, payload, due, deadline = current(key, 'v' .. name, 'm' .. name, stamp)
  return deadline == 0 and payload, due
end

local replies, stamp = {tonumber(redis.call('HGET', KEYS[1], 'audit:' .. database)) or 0}, primary
for i = 2, generations + 1 do stamp = stamp .. (lasting(KEYS[i], '', primary) or '?') end
for i = generations + 2, #KEYS do
  local payload, due = lasting(KEYS[i], variant, stamp)
  replies[#replies + 1] = payload and due > now and is_value(payload) and payload
end
return replies
