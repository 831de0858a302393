-- Storing and holding values. A policy is the array that `Source.options` packs.
local VARIANT, EXPIRY, JITTER, MISSING_EXPIRY, MISSING_JITTER, COLD_EXPIRY = 1, 2, 3, 4, 5, 6
local HOT_AFTER, HOLD_AFTER, WAIT, GRACE, REFRESH_AFTER, MISSING_REFRESH_AFTER, IS_RESULT = 7, 8, 9, 10, 11, 12, 13

-- The least time for which Redis keeps a new value, and how much may be added at random.
local function lifetime(policy, payload)
  if not is_value(payload) then return policy[MISSING_EXPIRY], policy[MISSING_JITTER] end
  if policy[COLD_EXPIRY] > 0 then return policy[COLD_EXPIRY], math.floor(policy[COLD_EXPIRY] / 6) end
  return policy[EXPIRY], policy[JITTER]
end

-- Write a value. Returns its logical expiry and its TTL, or nothing if Redis is full.
-- Each key draws its own times, so that rows filled together don't expire together.
local function put(key, policy, payload, fill, deadline, stamp)
  local draw = tonumber(string.sub(redis.sha1hex(fill .. key), 1, 8), 16) / 4294967296
  local refresh_after = policy[is_value(payload) and REFRESH_AFTER or MISSING_REFRESH_AFTER]
  local due, variant = now + math.floor(refresh_after * (1 - draw / 10)), policy[VARIANT]
  local meta = fill .. ' ' .. due .. ' ' .. deadline .. ' ' .. stamp
  if type(redis.pcall('HSET', key, 'v' .. variant, payload, 'm' .. variant, meta)) ~= 'number' then return end
  local least, spread = lifetime(policy, payload)
  return due, least + math.floor(spread * draw)
end

-- Reads since the last write. A full Redis may refuse to count.
local function count(key) return tonumber(redis.pcall('HINCRBY', key, 'n', 1)) or -1 end

-- List a holder for `length`, which the key's TTL must cover. Returns the length, or 0 for a refusal.
-- `reads` is the slot's count, if the caller has counted this read already.
local function hold(key, holder, length, policy, reads)
  local MAX_FIELDS, field = 4096, 'h' .. holder
  if length < 1 then return 0 end
  local found = redis.call('HMGET', key, 'u', field)
  local written = found[1] and string.match(found[1], '^(%d+) 1 ')
  if written and now - written < BRIEF and (reads or count(key)) < policy[HOLD_AFTER] then return 0 end
  length = math.floor(length)
  -- The holder may be listed for longer because of another variant.
  local added = redis.pcall('HSET', key, field, math.max(now + length, tonumber(found[2]) or 0))
  if added ~= 1 then return added == 0 and length or 0 end
  local fields = redis.call('HLEN', key)
  if (fields <= 64 and fields % 8 == 0) or (fields > 64 and now % 32 == 0) then
    local holders = {}
    for _, other in ipairs(redis.call('HKEYS', key)) do
      if string.sub(other, 1, 1) == 'h' then holders[#holders + 1] = other end
    end
    for at, deadline in ipairs(redis.call('HMGET', key, unpack(holders))) do
      if (tonumber(deadline) or 0) <= now then fields = fields - redis.call('HDEL', key, holders[at]) end
    end
  end
  if fields <= MAX_FIELDS then return length end
  redis.call('HDEL', key, field)
  return 0
end

-- As `hold`, for a value. No writer knows of a result, which ends with its generations, so it lists nobody.
local function hold_value(key, holder, length, policy, reads)
  return policy[IS_RESULT] and math.max(math.floor(length), 0) or hold(key, holder, length, policy, reads)
end

-- How long a value may be held: not past its logical expiry or its deadline, and so briefly that the
-- holder's next read finds it still in Redis.
local function hold_length(longest, least, due, deadline)
  return math.min(longest, least * 0.75, due - now, deadline > 0 and deadline - now or longest)
end

