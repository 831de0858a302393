-- A slot is a hash. The first letter of a field says what it is:
--   v<variant>  a sealed value; the sentinel "<>", then its generations, and perhaps a line with its sealed key;
--               or "!" for a value that can't be cached
--   m<variant>  "<its fill token> <logical expiry> <hard deadline or 0> <identity><generations>"
--   t<variant>  the fill token: "<token> <granted at> <identity>"
--   s<variant>  "<lock token> <stamp of the row that it dropped>", while nobody else has touched the slot
--   p           "<lock token> <u as it was>", while nobody else has touched the slot, for a lock that may be retracted
--   n           reads since the last write, where a policy counts them
--   o           a token that changes with every write, for versions.lua
--   q<process>  a process that waits for a fill
--   h<holder>   until when the holder may keep a value; the holder is a process's channel, or "#<copy>"
--   u           the last write: "<time> <1 if the slot is written too often to be held, or 0> <process>"
--   w           the write locks: MessagePack {token: deadline}
-- Invariants: a slot with a live write lock has no value and no fill token, and the key's TTL covers
-- every deadline inside it. Every release must keep the meaning of h, u and w, and drop all other fields
-- on a write: that is how releases invalidate each other's slots. Times are milliseconds on Redis's clock.
local LOCK, DOUBT, BRIEF = 10000, 60000, 1000

-- A value starts with a byte above 127. The sentinel and "!" don't.
local function is_value(payload) return (string.byte(payload) or 0) > 127 end

-- A value's fill token, the value, its logical expiry and its hard deadline, if it has the expected stamp.
local function current(key, value_name, meta_name, expected)
  local found = redis.pcall('HMGET', key, value_name, meta_name)
  if found.err then found = ask('HMGET', key, value_name, meta_name) end
  if not (found[1] and found[2]) then return end
  local fill, due, deadline, stamped = string.match(found[2], '^(%S+) (%d+) (%d+) (.*)$')
  if stamped ~= expected then return end
  deadline = deadline == '0' and 0 or tonumber(deadline)
  if deadline == 0 or deadline > now then return fill, found[1], tonumber(due), deadline end
end

-- A lock's deadline is rounded up to a number that tells which server set it.
local function mark_of(deadline) return (deadline - (tonumber(string.sub(identity, 1, 2), 16) or 0)) % 64 end
local function new_deadline() return now + LOCK + (64 - mark_of(now + LOCK)) % 64 end

-- Whether a lock's process still listens here. A token starts with the last 12 characters of that channel.
local function is_connected(token)
  local channel = (string.match(KEYS[1], '^.-:cg:') or '') .. 'to:' .. string.sub(token, 1, 12)
  return (redis.pcall('PUBSUB', 'NUMSUB', channel)[2] or 0) > 0
end

-- From a slot's w field: the locks that still matter, whether one is live, and whether one ran out lately, so
-- that its COMMIT may yet land. A process that has not died may only be standing still, so its lock stays live.
-- Not so a lock from before a failover, whose unlock may have gone to the old primary.
local function locks_in(packed)
  local locks, live, doubtful = {}, false, false
  if packed then
    local ok, found = pcall(cmsgpack.unpack, packed)
    for token, deadline in pairs(ok and type(found) == 'table' and found or {}) do
      if type(deadline) == 'number' and deadline + DOUBT > now then
        locks[token] = deadline
        local is_live = deadline > now or (mark_of(deadline) == 0 and is_connected(token))
        if is_live then live = true else doubtful = true end
      end
    end
  end
  return locks, live, doubtful
end

local function locks_of(key) return locks_in(ask('HGET', key, 'w')) end

local function wake(key, field)
  redis.call('HDEL', key, field)
  redis.pcall('PUBLISH', string.sub(field, 2), 'filled')
end

-- A slot's holders, its fields that a write drops, and whether it has been written lately. Waiters are woken.
local function survey(key)
  local holders, dropped, is_written = {}, {}, false
  for _, field in ipairs(ask('HKEYS', key)) do
    if field == 'w' or field == 'u' then
      is_written = true
    else
      local kind = string.sub(field, 1, 1)
      if kind == 'h' then
        holders[#holders + 1] = field
      elseif kind == 'q' then
        wake(key, field)
      else
        dropped[#dropped + 1] = field
      end
    end
  end
  return holders, dropped, is_written
end

local function drop(key, fields)
  for at = 1, #fields, 1000 do redis.call('HDEL', key, unpack(fields, at, math.min(at + 999, #fields))) end
end

