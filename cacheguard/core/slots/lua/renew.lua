-- Make the fill token ARGV[2] as young as a new one, if it is still the slot's. Replies 1 if it is.
local held, place = string.match(ask('HGET', KEYS[1], 't') or '', '^(%S+) %d+ (.*)$')
if held ~= ARGV[2] or place ~= identity then return 0 end
redis.pcall('HSET', KEYS[1], 't', held .. ' ' .. now .. ' ' .. identity)
cover(KEYS[1], LOCK)
return 1
