-- Give the fill token ARGV[1] another ARGV[2] milliseconds, if KEYS[1] still holds it. Replies 1 if it does.
if redis.pcall('GET', KEYS[1]) ~= ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[1], ARGV[2])
