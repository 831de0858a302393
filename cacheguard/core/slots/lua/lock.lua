-- Drop every value and fill token, add or extend a write lock, log the slots, and wake their holders.
-- Holders stay listed until the unlock, so that a second writer waits for them too.

-- Add to `changes` the s field of each row among the fields. Returns whether there is a row.
local function note_rows(key, fields, changes)
  local found = false
  for _, field in ipairs(fields) do
    local variant = string.match(field, '^v(.+)')
    -- No sentinel is that long, so a large row need not be read.
    if variant and (redis.call('HSTRLEN', key, field) > 4096 or is_value(redis.call('HGET', key, field))) then
      local stamp = string.match(redis.call('HGET', key, 'm' .. variant) or '', '^%S+ %d+ 0 (.*)$')
      found = true
      if stamp and #changes < 1000 then
        changes[#changes + 1], changes[#changes + 2] = 's' .. variant, token .. ' ' .. stamp
      end
    end
  end
  return found
end

for i = 1, slots do
  local key, changes = KEYS[i], {}
  local listed, dropped, is_written = survey(key)
  local locks, age, often, writer, last = writes_of(key, is_written)
  local is_held, rival_age = note_holders(i, listed), writer and writer ~= process and age
  for other, deadline in pairs(locks) do
    -- A token starts with the last 12 characters of its process's channel.
    if deadline > now and string.sub(other, 1, 12) ~= string.sub(process, -12) then rival_age = 0 end
  end
  if rival_age then rivals[#rivals + 1] = {i - 1, rival_age} end
  if note_rows(key, dropped, changes) then had_rows[#had_rows + 1] = i - 1 end
  if is_tentative then changes[#changes + 1], changes[#changes + 2] = 'p', token .. ' ' .. (last or '0') end
  if next(locks) then changes = {} end
  drop(key, dropped)
  locks[token] = new_deadline()
  -- A slot is written too often to be held from when a write finds holders soon after the last write.
  often = age < BRIEF and (often or is_held)
  redis.call('HSET', key, 'w', cmsgpack.pack(locks), 'u', just_written[often], unpack(changes))
  if listed[1] then cover(key, LOCK + DOUBT) else redis.call('PEXPIRE', key, LOCK + DOUBT) end
end
return finish(true)
