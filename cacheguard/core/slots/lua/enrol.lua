-- Count slots (ARGV[5...]) against the quota KEYS[1], and return those that have to make room for them.
-- The longest unused go first. A slot that was read again is given a head start of ARGV[4].
local limit, ttl, head_start = tonumber(ARGV[2]), ARGV[3], tonumber(ARGV[4])
-- The slots are stored already, so they must be counted even if that filled Redis: start with a delete.
ask('ZREM', KEYS[1], '')
if head_start > 0 then
  for i = 5, #ARGV do redis.call('ZADD', KEYS[1], 'XX', now + head_start, ARGV[i]) end
  return {}
end
local new = {}
for i = 5, #ARGV do
  if not redis.call('ZSCORE', KEYS[1], ARGV[i]) then new[#new + 1] = ARGV[i] end
end
local oldest = {}
local function trim(excess)
  if excess <= 0 then return end
  for _, name in ipairs(redis.call('ZRANGE', KEYS[1], 0, excess - 1)) do oldest[#oldest + 1] = name end
  redis.call('ZREMRANGEBYRANK', KEYS[1], 0, excess - 1)
end
-- Room is made first, so that the newest slots get their chance of a second read.
trim(math.min(#new, redis.call('ZCARD', KEYS[1]) + #new - limit))
for i = 5, #ARGV do redis.call('ZADD', KEYS[1], 'GT', now, ARGV[i]) end
trim(math.min(1000, redis.call('ZCARD', KEYS[1]) - limit))
cover(KEYS[1], ttl)
return oldest
