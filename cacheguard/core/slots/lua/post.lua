-- Where slots and the log are on different servers, this follows lock.lua. KEYS are the log and the leases.
local process, request, keys, holders = unpack(cmsgpack.unpack(ARGV[2]))
ask('HDEL', KEYS[1], '')  -- a script that starts with a delete may go on writing when Redis is full
return cmsgpack.pack(post(KEYS[1], KEYS[2], process, keys, holders, request))
