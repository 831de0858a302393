-- Set a process lease to `length`. KEYS are the log and the leases. Replies with the log's epoch and head,
-- the time, and the entries after `seen`, or nil in their place if some are gone. It leaves out the first
-- `fetched` of them, which the caller reads by itself.
local process, length, known_epoch, seen, fetched = unpack(cmsgpack.unpack(ARGV[2]))
-- A script that starts with a delete may go on writing when Redis is full.
ask('ZREMRANGEBYSCORE', KEYS[2], 0, now - 1)
redis.call('ZADD', KEYS[2], now + length, process)
cover(KEYS[2], length + BRIEF)
local epoch, head, tail = open_log(KEYS[1])
redis.call('PEXPIRE', KEYS[1], LOG_LIFE)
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
