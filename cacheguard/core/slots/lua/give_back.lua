-- End the lease of the process ARGV[2], but only if it is still the one granted to the token ARGV[2 + i]:
-- giving back an old lease must not cancel a newer one. An empty token ends any.
for i, key in ipairs(KEYS) do
  local token = string.match(ask('HGET', key, 'l' .. ARGV[2]) or '', '^%S+')
  if token == ARGV[2 + i] or ARGV[2 + i] == '' then redis.call('HDEL', key, 'l' .. ARGV[2]) end
end
return {}
