-- List the process ARGV[2] in KEYS[2] as a holder of the value at KEYS[1], for ARGV[3] milliseconds.
-- Replies with the value, and for how long the process may hold it: never past its expiry, and 0 if Redis is full.
local value, length = redis.call('GET', KEYS[1]), tonumber(ARGV[3])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
if type(redis.pcall('ZADD', KEYS[2], now + length, ARGV[2])) ~= 'number' then return {value, 0} end
redis.call('ZREMRANGEBYSCORE', KEYS[2], 0, now)
redis.call('PEXPIRE', KEYS[2], length)
local left = redis.call('PTTL', KEYS[1])
return {value, left >= 0 and math.min(left, length) or length}
