-- The invalidation log is one hash, so it is lost whole or not at all:
--   epoch       changes whenever entries may have been lost
--   head, tail  the entries are numbered tail + 1 to head
--   bytes       their size
--   <number>    a sign, then MessagePack {process, keys}. "+": every process must drop these slots, and
--               the process is followed by the time and the request, each on a line of its own.
--               "-": these slots were unlocked, which matters only to store.lua.
--   l<bucket>   see late.lua
-- It expires about LOG_LIFE after the last renewal of a lease.
-- Beside it, a sorted set has the deadline of each process lease.
local LOG_BYTES, ENTRY_BYTES, LOG_LIFE = 1048576, 64, 7200000

local function open_log(log)
  local state = ask('HMGET', log, 'epoch', 'head', 'tail', 'bytes')
  if state[1] and state[4] and string.match(state[1], '^%S*') == identity then
    return state[1], tonumber(state[2]), tonumber(state[3]), tonumber(state[4])
  end
  local epoch = identity .. ' ' .. clock[1] .. '.' .. clock[2]
  redis.call('UNLINK', log)
  redis.call('HSET', log, 'epoch', epoch, 'head', 0, 'tail', 0, 'bytes', 0)
  redis.call('PEXPIRE', log, LOG_LIFE)
  return epoch, 0, 0, 0
end

local function append(log, sign, process, keys)
  local _, head, tail, bytes = open_log(log)
  local entry = sign .. cmsgpack.pack({process, keys})
  head, bytes = head + 1, bytes + #entry + ENTRY_BYTES
  while bytes > LOG_BYTES and tail < head - 1 do
    tail = tail + 1
    bytes = bytes - redis.call('HSTRLEN', log, tail) - ENTRY_BYTES
    redis.call('HDEL', log, tail)
  end
  if bytes > LOG_BYTES then  -- the entry is too large by itself, so it leaves a gap
    redis.call('HSET', log, 'head', head, 'tail', head, 'bytes', 0)
  else
    redis.call('HSET', log, head, entry, 'head', head, 'tail', tail, 'bytes', bytes)
  end
end

-- Log the keys, and wake those `holders` ({process, its keys} each) whose lease is live: any other reads the
-- log before it uses memory again. Returns {process, what is left of its lease} for each one that was woken.
local function post(log, leases, process, keys, holders, request)
  append(log, '+', string.format('%s\n%.0f.%03d\n%s', process, now, clock[2] % 1000, request), keys)
  local woken = {}
  for _, holder in ipairs(holders) do
    local deadline = tonumber(ask('ZSCORE', leases, holder[1])) or 0
    if deadline >= now then
      redis.pcall('PUBLISH', holder[1], 'drop ' .. cmsgpack.pack({process, request, holder[2]}))
      woken[#woken + 1] = {holder[1], deadline - now + 1}
    end
  end
  return woken
end

