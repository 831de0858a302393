-- What lock.lua and unlock.lua share. The slots are the first `slots` keys. The log and the leases follow,
-- unless they are on another server. The reply is a `_Reply` of log.py.
local token, process, request, slots, has_waited, is_tentative, policies = unpack(cmsgpack.unpack(ARGV[2]))
local had_rows, rivals, stored, copies, holders, place_of = {}, {}, {}, {}, {}, {}
local just_written = {[false] = now .. ' 0 ' .. process, [true] = now .. ' 1 ' .. process}
-- A script that starts with a delete may go on writing when Redis is full.
ask('HDEL', KEYS[1], 'n')

-- Note the copies of slot i, and its holders other than this process. Returns whether it has any.
local function note_holders(i, listed)
  local key, found = KEYS[i], false
  local deadlines = listed[1] and redis.call('HMGET', key, unpack(listed))
  for at, field in ipairs(listed) do
    local holder = string.sub(field, 2)
    if holder ~= process and (tonumber(deadlines[at]) or 0) >= now then
      found = true
      if string.sub(holder, 1, 1) == '#' then
        copies[#copies + 1] = {i - 1, string.sub(holder, 2)}
      elseif place_of[holder] then
        table.insert(holders[place_of[holder]][2], key)
      else
        holders[#holders + 1] = {holder, {key}}
        place_of[holder] = #holders
      end
    end
  end
  return found
end

-- The slot's locks, how long ago it was last written, whether it was written often then, by which process,
-- and the field that says so.
local function writes_of(key, is_written)
  if not is_written then return {}, now, false end
  local found = redis.call('HMGET', key, 'w', 'u')
  local at, often, writer = string.match(found[2] or '', '^(%d+) (%d) (.*)$')
  return locks_in(found[1]), now - (at or 0), often == '1', writer, found[2]
end

local function finish(must_post)
  local log, keys, woken, is_logged = KEYS[slots + 1], {unpack(KEYS, 1, slots)}, {}, must_post
  if log and must_post then
    woken, holders, must_post = post(log, KEYS[slots + 2], process, keys, holders, request), {}, false
  elseif log then
    append(log, '-', process, keys)
  end
  return cmsgpack.pack({had_rows, rivals, stored, copies, must_post, holders, woken, is_logged})
end

