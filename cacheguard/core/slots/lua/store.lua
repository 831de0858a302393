-- Store the values ARGV[2 + i] of one source, where no write can have overtaken them. `proof` says how that is known:
--   token     the caller's fill token is still the slot's. The fill ends, and an empty value only ends it.
--   log       the log, which is the last key, has not named the slot since `position`, and it has no lock.
--   checked   none is needed, since every reader checks such a value.
-- `life`, if not 0, is a hard deadline counted from the token's grant.
-- Two replies for each key: the stored value's fill token or 0, and for how long the caller may hold it.
local MAX_FIELDS, MAX_ENTRIES, MAX_EXAMINED = 8192, 200, 8
local token, holder, longest, generations, life, proof, position, policy =
  unpack(cmsgpack.unpack(ARGV[2]))
local variant, stamp, slots = policy[VARIANT], identity .. table.concat(generations), #ARGV - 2

-- The keys that were locked or unlocked since `position`, or nil if that can't be told quickly.
local function written_since(log)
  local seen, epoch = string.match(position, '^(%d+) (.*)$')
  local state = ask('HMGET', log, 'epoch', 'head', 'tail')
  if state[1] ~= epoch or string.match(epoch, '^%S*') ~= identity then return end
  if seen - state[3] < 0 or state[2] - seen > MAX_ENTRIES then return end
  local written = {}
  for number = seen + 1, tonumber(state[2]) do
    for _, key in ipairs(cmsgpack.unpack(string.sub(redis.call('HGET', log, number), 2))[2]) do written[key] = true end
  end
  return written
end

local written = proof == 'log' and written_since(KEYS[slots + 1])

-- The fill token and the deadline to store a value with, if it may be stored.
local function admit(key, payload)
  if proof == 'token' then
    local held, granted, place = string.match(ask('HGET', key, 't' .. variant) or '', '^(%S+) (%d+) (.*)$')
    if not (held == token and place == identity) then return end
    local _, _, doubtful = locks_of(key)
    granted = granted or now
    return token, life > 0 and granted + life or doubtful and granted + BRIEF or 0
  end
  local fill, present, _, deadline = current(key, 'v' .. variant, 'm' .. variant, stamp)
  if present == payload then return fill, deadline end
  if (proof == 'checked' or (written and not written[key])) and not next((locks_of(key))) then return token, 0 end
end

-- No delete comes before these writes, so a full Redis refuses them.
local outcomes = {}
for i = 1, slots do
  local fill, deadline = admit(KEYS[i], ARGV[2 + i])
  outcomes[i] = {fill, deadline}
  if fill and ARGV[2 + i] ~= '' then
    outcomes[i][3], outcomes[i][4] = put(KEYS[i], policy, ARGV[2 + i], fill, deadline, stamp)
  end
end

-- Reads of one variant keep the whole slot alive. Drop the others once they are past their logical expiry,
-- such as those of an earlier release or SECRET_KEY, or have an old generation of the table, which comes first in
-- every stamp. Those from before a restart of the database do.
local function drop_expired_variants(key, fields)
  local examined, live = 0, identity .. (generations[1] or '')
  for _, field in ipairs(fields) do
    local other = string.match(field, '^m(.+)')
    if other and other ~= variant then
      local due, stamped = string.match(redis.call('HGET', key, field), '^%S+ (%d+) %d+ (.*)$')
      if not due or tonumber(due) < now or string.sub(stamped, 1, #live) ~= live then
        redis.call('HDEL', key, field, 'v' .. other)
      end
      examined = examined + 1
      if examined == MAX_EXAMINED then return end
    end
  end
end

local replies = {}
for i = 1, slots do
  local key, payload, fill, deadline, due, ttl = KEYS[i], ARGV[2 + i], unpack(outcomes[i], 1, 4)
  replies[2 * i - 1], replies[2 * i] = 0, 0
  if fill then
    if proof == 'token' then redis.call('HDEL', key, 't' .. variant) end
    local fields, alone = redis.call('HKEYS', key), true
    for _, field in ipairs(fields) do
      if string.sub(field, 1, 1) == 'q' then
        wake(key, field)
      elseif field ~= 'v' .. variant and field ~= 'm' .. variant and field ~= 'n' and field ~= 'u' then
        alone = false
      end
    end
    if #fields > MAX_FIELDS then
      drop(key, (select(2, survey(key))))
    elseif due then
      if not alone then drop_expired_variants(key, fields) end
      ttl = life > 0 and life or ttl
      if alone then redis.call('PEXPIRE', key, ttl) else cover(key, ttl) end
      replies[2 * i - 1] = fill
      -- A sentinel is held from its second read, so that a scan for missing rows leaves no holders behind.
      if is_value(payload) then
        replies[2 * i] = hold_value(key, holder, hold_length(longest, lifetime(policy, payload), due, deadline), policy)
      end
    end
  end
end
return replies
