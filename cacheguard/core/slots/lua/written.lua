-- At least how many milliseconds ago the slot's last write ended. It remembers a write for BRIEF or longer.
local _, is_locked = locks_of(KEYS[1])
if is_locked then return 0 end
local at = string.match(redis.call('HGET', KEYS[1], 'u') or '', '^%d+')
return at and now - at or BRIEF
