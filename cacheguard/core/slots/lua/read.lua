-- Read the slots of one source. A value counts only if it was stamped with all of its `generations`, and a
-- sentinel only if it also names those of `absence`. Each generation is given as its value, or as the number
-- of its key. By those numbers, `listed` has the values under which the caller is a holder already.
-- The values' keys are `first` to `last`. The log may follow them.
-- Three replies for each key: the fill token of its value, the value, and for how long the caller may hold it
-- (-1: past its logical expiry, and the caller now holds the fill token); or a state, a detail of that state
-- or 0, and 0. Then, if a fill token was granted, the log's position.
-- `cap` is the size of the largest value to send: 0 for any, -1 for none. commands.py describes the modes.
local FILL, FILLING, LOCKED, OVERRUN, ABSENT, FULL, LARGE, DORMANT = 1, 2, 3, 4, 5, 6, 7, 8
local token, holder, longest, earned, mode, generations, absence, listed, first, last, cap, ignored, draw, policy =
  unpack(cmsgpack.unpack(ARGV[2]))
local variant, wait = policy[VARIANT], policy[WAIT]
policy[HOLD_AFTER] = policy[HOLD_AFTER] - earned
local replies, has_claimed, is_ignored = {}, false, {}
for _, fill in ipairs(ignored) do is_ignored[fill] = true end
for i = 1, last do replies[3 * i - 2], replies[3 * i - 1], replies[3 * i] = ABSENT, 0, 0 end

-- Each key draws its own expiry, so that rows read together don't expire together. Most reads change
-- nothing here, but a primary that was demoted still refuses the command.
local function slide(key, least, spread)
  if redis.call('PEXPIRE', key, least, 'GT') == 0 then return end
  draw = (draw + 0.618034) % 1
  redis.call('PEXPIRE', key, least + math.floor(spread * draw))
end

-- HSET, which returns false if Redis is full. Any other refusal, such as a demoted primary's, ends the script.
local function set_unless_full(key, ...)
  local reply = redis.pcall('HSET', key, ...)
  if type(reply) == 'table' and not string.find(reply.err, 'OOM') then error(reply) end
  return type(reply) == 'number'
end

local function claim(key)
  local other, granted, place = string.match(redis.call('HGET', key, 't' .. variant) or '', '^(%S+) (%d+) (.*)$')
  if granted and place == identity then
    if now - granted < wait then return FILLING, other end
    if now - granted < LOCK + wait then return OVERRUN end
  end
  if not set_unless_full(key, 't' .. variant, token .. ' ' .. now .. ' ' .. identity) then return FULL end
  cover(key, LOCK + wait)
  has_claimed = true
  return FILL
end

local function generation(key, held, is_wanted)
  local fill, value, _, deadline = current(key, 'v', 'm', identity)
  if mode == 'look' then return fill or ABSENT, value or 0, 0 end
  if fill and value == held then return fill, value, 0 end
  if not fill then
    local locks, live, doubtful = locks_of(key)
    for other in pairs(live and locks or {}) do
      if string.sub(other, -1) == 'z' then return DORMANT, 0, 0 end
    end
    if live then return LOCKED, 0, 0 end
    fill, value, deadline = token, token, doubtful and now + BRIEF or 0
    if not set_unless_full(key, 'v', value, 'm', fill .. ' 0 ' .. deadline .. ' ' .. identity) then
      return FULL, 0, 0
    end
    cover(key, BRIEF)
  end
  -- It outlives every value that is stamped with it, and every deadline in its slot.
  local least = math.max(policy[EXPIRY] + policy[JITTER], policy[MISSING_EXPIRY] + policy[MISSING_JITTER]) + BRIEF
  slide(key, least, policy[EXPIRY] / 24)
  return fill, value, is_wanted and hold(key, holder, hold_length(longest, least, math.huge, deadline), policy) or 0
end

-- The generations' values joined, or nil and the state of one that has none.
local function resolve(parts, separator, is_wanted)
  local values = {}
  for at, part in ipairs(parts) do
    values[at] = part
    if type(part) == 'number' then
      local fill, value, length = generation(KEYS[part], listed[part], is_wanted)
      replies[3 * part - 2], replies[3 * part - 1], replies[3 * part] = fill, value, length
      if type(fill) == 'number' then return nil, fill end
      values[at] = value
    end
  end
  return table.concat(values, separator)
end

local stamp, stopped = resolve(generations, '', true)
local absent, unknown

local function value(key)
  if cap > 0 then
    local size = ask('HSTRLEN', key, 'v' .. variant)
    if size > cap then return LARGE, size, 0 end
  end
  local fill, payload, due, deadline = current(key, 'v' .. variant, 'm' .. variant, identity .. stamp)
  if fill and string.sub(payload, 1, 2) == '<>' then
    if not (absent or unknown) then absent, unknown = resolve(absence, ' ', true) end
    if unknown then return unknown, 0, 0 end
    if string.match(payload, '^[^\n]*') ~= '<>' .. absent then fill = nil end
  end
  if not fill or is_ignored[fill] or (policy[GRACE] > 0 and due + policy[GRACE] <= now) then
    if mode == 'peek' or mode == 'look' then return ABSENT, 0, 0 end
    local _, live = locks_of(key)
    if live then return LOCKED, 0, 0 end
    local state, other = claim(key)
    if state == FILLING then redis.pcall('HSET', key, 'q' .. holder, 1) end
    return state, other or 0, 0
  end
  if mode == 'look' then return fill, payload, due - now end
  local least, spread = lifetime(policy, payload)
  local reads = policy[COLD_EXPIRY] > 0 and is_value(payload) and count(key) or nil
  if reads and reads >= policy[HOT_AFTER] then least, spread = policy[EXPIRY], policy[JITTER] end
  local length = payload == '!' and 0 or hold_value(key, holder, hold_length(longest, least, due, deadline), policy, reads)
  if deadline == 0 then slide(key, least, spread) elseif length > 0 then cover(key, length) end
  if (mode == 'refresh' or (mode == 'fill' and due <= now)) and claim(key) == FILL then length = -1 end
  return fill, cap < 0 and '' or payload, length
end

for i = first, last do
  if stopped then
    replies[3 * i - 2] = stopped
  else
    replies[3 * i - 2], replies[3 * i - 1], replies[3 * i] = value(KEYS[i])
  end
end

if has_claimed then
  -- Like the generations, these must be read before the SELECT, which may find nothing.
  if not (absent or unknown) then resolve(absence, ' ', false) end
  if KEYS[last + 1] then
    local epoch, head = open_log(KEYS[last + 1])
    replies[3 * last + 1] = head .. ' ' .. epoch
  end
end
return replies
