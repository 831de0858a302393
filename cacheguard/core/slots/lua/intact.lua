-- Whether the lock ARGV[2] is live on every slot. If so, none of them has had a value or a new holder under it.
ask('HDEL', KEYS[1], 'n')  -- a primary that was demoted refuses this
for _, key in ipairs(KEYS) do
  if (locks_of(key)[ARGV[2]] or 0) <= now then return 0 end
end
return 1
