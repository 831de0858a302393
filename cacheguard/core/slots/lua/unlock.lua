-- Remove the caller's lock. If it was lost, readers may have stored and held the old row since, so every value
-- is dropped again, and the slots are logged again. With a token that holds no lock, that is all this does.
-- ARGV[2 + i], if not empty, is a new row for slot i. It takes the stamp of the row that the lock dropped, and
-- is stored only if nobody has touched the slot since.
local was_lost = false
for i = 1, slots do
  local key, payload, stamp = KEYS[i], ARGV[2 + i] or '', nil
  if payload ~= '' then
    local sole, stamped = string.match(ask('HGET', key, 's' .. policies[i][VARIANT]) or '', '^(%S+) (.+)$')
    stamp = sole == token and stamped
  end
  local listed, locks = revoke(key), locks_of(key)
  local is_intact = has_waited and (locks[token] or 0) > now
  if is_intact then
    -- Each holder has dropped its copy or will read the log first, and none was added under the lock.
    for _, holder in ipairs(listed) do redis.call('HDEL', key, 'h' .. holder) end
    local _, often = last_write(key)
    redis.call('HSET', key, 'u', now .. (often and ' 1 ' or ' 0 ') .. process)
  else
    was_lost = true
    note_holders(key, listed)
  end
  locks[token] = nil
  if next(locks) then redis.call('HSET', key, 'w', cmsgpack.pack(locks)) else redis.call('HDEL', key, 'w') end
  local ttl = next(locks) and LOCK + DOUBT or BRIEF
  if is_intact and stamp and not next(locks) then
    local _, life = put(key, policies[i], payload, token, 0, stamp)
    if life then stored[#stored + 1], ttl = key, life end
  end
  if is_intact or not listed[1] then redis.call('PEXPIRE', key, ttl) end
end
return finish(was_lost)
