-- For each key, the time left of the longest lease held by a process other than ARGV[2].
local replies = {}
for i, key in ipairs(KEYS) do
  replies[i] = 0
  for _, field in ipairs(ask('HKEYS', key)) do
    if string.sub(field, 1, 1) == 'l' and string.sub(field, 2, 2) ~= '#' and field ~= 'l' .. ARGV[2] then
      local _, left = lease_in(key, field)
      replies[i] = math.max(replies[i], left or 0)
    end
  end
end
return replies
