-- The lock ARGV[2] keeps its deadline, but no longer outlasts it while its process is connected.
for _, key in ipairs(KEYS) do
  ask('HDEL', key, '')  -- a script that starts with a delete may go on writing when Redis is full
  local locks = locks_of(key)
  if locks[ARGV[2]] then
    locks['.' .. ARGV[2]], locks[ARGV[2]] = locks[ARGV[2]], nil
    redis.call('HSET', key, 'w', cmsgpack.pack(locks))
  end
end
return 1
