-- For each slot, a token that the next write drops with the slot's other fields. A locked slot keeps none.
local replies = {}
for i, key in ipairs(KEYS) do
  replies[i] = ask('HGET', key, 'o')
  if not replies[i] then
    replies[i] = ARGV[2]
    local _, live = locks_of(key)
    if not live and type(redis.pcall('HSET', key, 'o', ARGV[2])) == 'number' then cover(key, 3600000) end
  end
end
return replies
