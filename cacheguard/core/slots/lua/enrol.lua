-- Count slots (ARGV[4...]) against the quota KEYS[1], and return the oldest ones past its limit.
local limit, ttl = tonumber(ARGV[2]), ARGV[3]
-- The slots are stored already, so they must be counted even if that filled Redis: start with a delete.
redis.call('ZREM', KEYS[1], '')
for i = 4, #ARGV do redis.call('ZADD', KEYS[1], now, ARGV[i]) end
cover(KEYS[1], ttl)
local excess = redis.call('ZCARD', KEYS[1]) - limit
if excess <= 0 then return {} end
local oldest = redis.call('ZRANGE', KEYS[1], 0, excess - 1)
redis.call('ZREMRANGEBYRANK', KEYS[1], 0, excess - 1)
return oldest
