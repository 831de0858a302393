-- Replace the value ARGV[1] with ARGV[2] and keep its expiry. Replies 0 if the key holds anything else.
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[2], 'KEEPTTL')
return 1
