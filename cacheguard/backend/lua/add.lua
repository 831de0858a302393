-- Add ARGV[1] to a counter, which must exist unless ARGV[2] is 1.
-- The sum is read back as text, because a Lua number is exact only up to 2^53.
if ARGV[2] ~= '1' and redis.call('EXISTS', KEYS[1]) == 0 then return false end
redis.call('INCRBY', KEYS[1], ARGV[1])
return redis.call('GET', KEYS[1])
