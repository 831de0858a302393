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
  local listed, dropped, is_written = survey(key)
  local locks, _, often = writes_of(key, is_written)
  local is_intact = has_waited and (locks[token] or 0) > now
  if is_intact then
    -- Each holder has dropped its entry or will read the log first, and none was added under the lock.
    for _, field in ipairs(listed) do dropped[#dropped + 1] = field end
    local locker, last = string.match(is_tentative and redis.call('HGET', key, 'p') or '', '^(%S+) (.*)$')
    redis.call('HSET', key, 'u', locker == token and last or just_written[often])
  else
    was_lost = true
    note_holders(i, listed)
  end
  locks[token] = nil
  if next(locks) then redis.call('HSET', key, 'w', cmsgpack.pack(locks)) else dropped[#dropped + 1] = 'w' end
  drop(key, dropped)
  local ttl = next(locks) and LOCK + DOUBT or BRIEF
  if is_intact and stamp and not next(locks) then
    local _, life = put(key, policies[i], payload, token, 0, stamp)
    if life then stored[#stored + 1], ttl = i - 1, life end
  end
  if is_intact or not listed[1] then redis.call('PEXPIRE', key, ttl) end
end
return finish(was_lost)
