-- Remove the values of slots that fell out of a quota. Locks, holders and fill tokens stay.
-- Unless ARGV[2] is "all", only sentinels and "!" go: the row may have been created since.
-- Replies with the keys that lost a value and are kept in Redis by their holders.
local held = {}
for _, key in ipairs(KEYS) do
  local is_evicted, is_held = false, false
  for _, field in ipairs(ask('HKEYS', key)) do
    local kind = string.sub(field, 1, 1)
    if kind == 'v' and (ARGV[2] == 'all' or not is_value(redis.call('HGET', key, field))) then
      is_evicted = true
      redis.call('HDEL', key, field, 'm' .. string.sub(field, 2), 'n', 'u')
    end
    is_held = is_held or kind == 'h'
  end
  if is_evicted and is_held then held[#held + 1] = key end
end
return held
