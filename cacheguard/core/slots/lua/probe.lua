-- Fails on a server that takes no writes, or lacks what the other scripts use. It leaves KEYS[1] empty.
ask('HDEL', KEYS[1], 'n')
redis.call('PEXPIRE', KEYS[1], 1, 'GT')
return 1
