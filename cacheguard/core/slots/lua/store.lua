-- Store a value only if the caller's fill token is still the slot's, then end the fill.
-- ARGV[2 + i] is the value; an empty one only gives the token up. `life`, if not 0, is a hard deadline
-- counted from the token's grant. Replies 1 for each value stored.
local MAX_FIELDS = 8192
local token, variant, generations, refresh_after, life, ttls = unpack(cmsgpack.unpack(ARGV[2]))
local replies, ended = {}, {}

for i, key in ipairs(KEYS) do
  local held, granted, place = string.match(ask('HGET', key, 't' .. variant) or '', '^(%S+) (%d+) (.*)$')
  replies[i] = 0
  if held == token and place == identity then
    ended[i] = true
    if ARGV[2 + i] ~= '' then
      local _, _, doubtful = locks_of(key)
      local deadline = life > 0 and granted + life or doubtful and granted + BRIEF or 0
      local meta = token .. ' ' .. (now + refresh_after) .. ' ' .. deadline .. ' ' .. identity .. generations
      -- No delete comes before this write, so a full Redis refuses it.
      replies[i] = type(redis.pcall('HSET', key, 'v' .. variant, ARGV[2 + i], 'm' .. variant, meta)) == 'number' and 1 or 0
    end
  end
end

for i, key in ipairs(KEYS) do
  if ended[i] then
    redis.call('HDEL', key, 't' .. variant)
    local fields, alone = redis.call('HKEYS', key), true
    for _, field in ipairs(fields) do
      if string.sub(field, 1, 1) == 'q' then
        wake(key, field)
      elseif field ~= 'v' .. variant and field ~= 'm' .. variant and field ~= 'n' then
        alone = false
      end
    end
    if #fields > MAX_FIELDS then
      revoke(key)
    elseif replies[i] == 1 then
      local ttl = life > 0 and life or ttls[is_value(ARGV[2 + i]) and 1 or 2]
      -- Each key draws its own expiry, so that rows filled together don't expire together.
      if life == 0 then ttl = ttl[1] + tonumber(string.sub(redis.sha1hex(token .. key), 1, 10), 16) % (ttl[2] + 1) end
      if alone then redis.call('PEXPIRE', key, ttl) else cover(key, ttl) end
    end
  end
end
return replies
