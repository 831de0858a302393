-- Set a process lease to `length`. KEYS are the log and the leases. Replies with the log's epoch and head,
-- the time, and the entries after `seen`, or nil in their place if some are gone. It leaves out the first
-- `fetched` of them, which the caller reads by itself.
local TIDY_EVERY = 10000
local process, length, known_epoch, seen, seen_at, fetched = unpack(cmsgpack.unpack(ARGV[2]))
-- A script that starts with a delete may go on writing when Redis is full.
ask('ZREM', KEYS[2], '')
local is_new = redis.call('ZADD', KEYS[2], now + length, process) == 1
local epoch, head, tail = open_log(KEYS[1])
-- Renewals are the commonest call, so a process tidies up only at its first in each period.
if is_new or math.floor(now / TIDY_EVERY) ~= math.floor(seen_at / TIDY_EVERY) then
  redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now - 1)
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, LOG_LIFE) end
end
if epoch ~= known_epoch or seen < tail or seen > head then return {epoch, head, now, false} end
local entries = {}
for first = seen + fetched + 1, head, 1000 do
  local numbers = {}
  for number = first, math.min(first + 999, head) do numbers[#numbers + 1] = number end
  for _, entry in ipairs(redis.call('HMGET', KEYS[1], unpack(numbers))) do
    if string.sub(entry, 1, 1) == '+' then entries[#entries + 1] = entry end
  end
end
return {epoch, head, now, entries}
