-- Read slots. Generations come first, and a value counts only if it was stamped with all of them.
-- ARGV[2 + i]: "g" for a generation or "v" for a value, upper case to ask for a lease, then a fill to ignore.
-- Three replies for each key: the fill token of its value, the value, and the lease's length
-- (-1: past its logical expiry, and the caller now holds the fill token); or a state, the
-- token of the fill to wait for (or 0), and 0.
local FILL, FILLING, LOCKED, OVERRUN, ABSENT, FULL = 1, 2, 3, 4, 5, 6
local token, holder, mode, known, draw, policy = unpack(cmsgpack.unpack(ARGV[2]))
local variant, expiry, jitter, missing_expiry, missing_jitter, cold_expiry, hot_after, lease_after, wait = unpack(policy)
local value_field, meta_field = 'v' .. variant, 'm' .. variant
local stamp = identity .. known

-- Each key draws its own expiry, so that rows read together don't expire together. Most reads change
-- nothing here, but a primary that was demoted still refuses the command.
local function slide(key, least, spread)
  if redis.call('PEXPIRE', key, least, 'GT') == 0 then return end
  draw = (draw + 0.618034) % 1
  redis.call('PEXPIRE', key, least + math.floor(spread * draw))
end

-- Most calls are one plain hit, which takes less time than defining the functions below.
if #KEYS == 1 and ARGV[3] == 'v' and mode ~= 'refresh' and cold_expiry == 0 then
  local fill, payload, due, deadline = current(KEYS[1], value_field, meta_field, stamp)
  if deadline == 0 and due > now and is_value(payload) then
    slide(KEYS[1], expiry, jitter)
    return {fill, payload, 0}
  end
end

local function lease(key, deadline)
  local length, recorded = LEASE, LEASE
  if deadline > 0 then
    -- The holder may have a longer lease for another variant, which writers must still wait for.
    local _, left = lease_in(key, 'l' .. holder)
    length = math.min(LEASE, deadline - now)
    recorded = math.max(length, left or 0)
  end
  if redis.call('HSET', key, 'l' .. holder, token .. ' ' .. (now + recorded)) == 1
      and redis.call('HLEN', key) % 64 == 0 then
    for _, field in ipairs(redis.call('HKEYS', key)) do
      if string.sub(field, 1, 1) == 'l' then lease_in(key, field) end
    end
  end
  cover(key, LEASE)
  return length
end

-- Reads since the last write. A full Redis may refuse to count, and then grants no lease.
local function count(key) return tonumber(redis.pcall('HINCRBY', key, 'n', 1)) or -1 end

local function claim(key)
  local other, granted, place = string.match(redis.call('HGET', key, 't' .. variant) or '', '^(%S+) (%d+) (.*)$')
  if granted and place == identity then
    if now - granted < wait then return FILLING, other end
    if now - granted < LOCK + wait then return OVERRUN end
  end
  if type(redis.pcall('HSET', key, 't' .. variant, token .. ' ' .. now .. ' ' .. identity)) == 'table' then
    return FULL
  end
  cover(key, LOCK + wait)
  return FILL
end

local function generation(key, leased)
  local fill, value, _, deadline = current(key, 'v', 'm', identity)
  if not fill then
    local _, live, doubtful = locks_of(key)
    if live then return LOCKED, 0, 0 end
    fill, value, deadline = token, token, doubtful and now + BRIEF or 0
    if type(redis.pcall('HSET', key, 'v', value, 'm', fill .. ' 0 ' .. deadline .. ' ' .. identity)) == 'table' then
      return FULL, 0, 0
    end
    cover(key, LEASE)
  end
  -- It outlives every value that is stamped with it, and every deadline in its slot.
  slide(key, math.max(expiry + jitter, missing_expiry + missing_jitter) + LEASE, expiry / 24)
  stamp = stamp .. value
  return fill, value, leased and count(key) >= lease_after and lease(key, deadline) or 0
end

local function value(key, leased, ignored)
  local fill, payload, due, deadline = current(key, value_field, meta_field, stamp)
  if not fill or fill == ignored then
    if mode == 'peek' then return ABSENT, 0, 0 end
    local _, live = locks_of(key)
    if live then return LOCKED, 0, 0 end
    local state, other = claim(key)
    if state == FILLING then redis.pcall('HSET', key, 'q' .. holder, 1) end
    return state, other or 0, 0
  end
  local is_row = is_value(payload)
  local cold = cold_expiry > 0 and is_row
  local reads = (leased or cold) and count(key) or 0
  local length = leased and reads >= lease_after and lease(key, deadline) or 0
  if deadline == 0 then
    if not is_row then
      slide(key, missing_expiry, missing_jitter)
    elseif cold and reads < hot_after and length == 0 then
      slide(key, cold_expiry, cold_expiry / 6)
    else
      slide(key, expiry, jitter)
    end
  end
  if (mode == 'refresh' or (mode == 'fill' and due <= now)) and claim(key) == FILL then length = -1 end
  return fill, payload, length
end

local replies, stopped = {}, nil
for i, key in ipairs(KEYS) do
  local kind, ignored, at = ARGV[2 + i], nil, 3 * i
  if #kind > 1 then kind, ignored = string.sub(kind, 1, 1), string.sub(kind, 2) end
  if stopped then
    replies[at - 2], replies[at - 1], replies[at] = stopped, 0, 0
  elseif kind == 'g' or kind == 'G' then
    replies[at - 2], replies[at - 1], replies[at] = generation(key, kind == 'G')
    if type(replies[at - 2]) == 'number' then stopped = replies[at - 2] end
  else
    replies[at - 2], replies[at - 1], replies[at] = value(key, kind == 'V', ignored)
  end
end
return replies
