-- Remove values that fell out of a quota. Locks, holders and fill tokens stay. ARGV[2] has {variant, whether
-- only a sentinel or "!" is to go} for each key: the row may have been created since.
-- Replies with the keys that lost a value and are kept in Redis by their holders.
local held = {}
for i, what in ipairs(cmsgpack.unpack(ARGV[2])) do
  local key, variant, only_missing = KEYS[i], unpack(what)
  local payload = ask('HGET', key, 'v' .. variant)
  if payload and not (only_missing and is_value(payload)) then
    redis.call('HDEL', key, 'v' .. variant, 'm' .. variant, 'n')
    local is_held, is_empty = false, true
    for _, field in ipairs(redis.call('HKEYS', key)) do
      local is_holder = string.sub(field, 1, 1) == 'h'
      is_held = is_held or (is_holder and (tonumber(redis.call('HGET', key, field)) or 0) >= now)
      is_empty = is_empty and (is_holder or field == 'u')
    end
    if is_held then
      held[#held + 1] = key
    elseif is_empty then
      -- written.lua counts on a write being remembered for this long.
      if redis.call('HGET', key, 'u') then redis.call('PEXPIRE', key, BRIEF) else redis.call('DEL', key) end
    end
  end
end
return held
