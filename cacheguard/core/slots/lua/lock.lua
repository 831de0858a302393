-- Drop every value and fill token, add or extend a write lock, log the slots, and wake their holders.
-- Holders stay listed until the unlock, so that a second writer waits for them too.
local JUST_NOW = 5
for i = 1, slots do
  local key = KEYS[i]
  local listed, rows = revoke(key)
  local is_held, locks = note_holders(key, listed), locks_of(key)
  local age, often, writer = last_write(key)
  local is_contended = age <= JUST_NOW and writer ~= process
  for other, deadline in pairs(locks) do
    -- A token starts with the last 12 characters of its process's channel.
    is_contended = is_contended or (deadline > now and string.sub(other, 1, 12) ~= string.sub(process, -12))
  end
  if is_contended then contended[#contended + 1] = key end
  if next(rows) then had_rows[#had_rows + 1] = key end
  if not next(locks) then
    for variant, meta in pairs(rows) do
      redis.call('HSET', key, 's' .. variant, token .. ' ' .. (string.match(meta, '^%S+ %d+ 0 (.*)$') or ''))
    end
  end
  locks[token] = now + LOCK
  -- A slot is written too often to be held from when a write finds holders soon after the last write.
  often = age < BRIEF and (often or is_held)
  redis.call('HSET', key, 'w', cmsgpack.pack(locks), 'u', now .. (often and ' 1 ' or ' 0 ') .. process)
  if listed[1] then cover(key, LOCK + DOUBT) else redis.call('PEXPIRE', key, LOCK + DOUBT) end
end
return finish(true)
