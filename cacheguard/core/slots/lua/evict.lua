-- Remove the values of slots that fell out of a quota. Locks, leases and fill tokens stay.
-- Unless ARGV[2] is "all", only sentinels and "!" go: the row may have been created since.
for _, key in ipairs(KEYS) do
  for _, field in ipairs(ask('HKEYS', key)) do
    if string.sub(field, 1, 1) == 'v' and (ARGV[2] == 'all' or not is_value(redis.call('HGET', key, field))) then
      redis.call('HDEL', key, field, 'm' .. string.sub(field, 2), 'n')
    end
  end
end
return {}
