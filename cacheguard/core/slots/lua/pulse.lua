-- One process's heartbeat: it reports, and hears from the fleet. KEYS[1] is the fleet's state; the other
-- keys used here extend its name, and so share its hash tag.
local DAY, ROLE, BUCKET, BUCKETS, KEPT, TOP, RANK_EVERY = 86400000, 700, 5000, 12, 1000, 100, 500
local fleet = KEYS[1]
local process, audits, reads, counts, ranking_seen, pins_due = unpack(cmsgpack.unpack(ARGV[2]))
local info = redis.pcall('INFO', 'replication')

-- A script that starts with a delete may go on writing when Redis is full.
ask('HDEL', fleet, '')
redis.pcall('PUBLISH', process, 'alive')

local known = redis.call('HGET', fleet, 'identity')
if known ~= identity then redis.call('HSET', fleet, 'identity', identity, 'replaced', known and now or 0) end

-- For each database: when its latest audit began, and whether this process is to run the next.
local audited = {}
for i, audit in ipairs(audits) do
  local database, began, willing = unpack(audit)
  local latest = tonumber(redis.call('HGET', fleet, 'audit:' .. database)) or 0
  if latest > now then latest = 0 end
  if began > latest and began <= now then
    latest = began
    redis.call('HSET', fleet, 'audit:' .. database, began)
  end
  local role = fleet .. ':auditor:' .. database
  local mine = willing and (redis.call('GET', role) or process) == process
  if mine then redis.call('SET', role, process, 'PX', ROLE) end
  audited[i] = {latest, mine and 1 or 0}
end

for _, count in ipairs(counts) do
  local key = fleet .. ':counts:' .. count[1]
  redis.call('HINCRBY', key, count[2], count[3])
  redis.call('EXPIRE', key, 3700, 'NX')
end

local bucket = math.floor(now / BUCKET)
local function reads_key(age) return fleet .. ':reads:' .. (bucket - age) end
for _, read in ipairs(reads) do redis.call('ZINCRBY', reads_key(0), read[2], read[1]) end
if #reads > 0 then redis.call('PEXPIRE', reads_key(0), BUCKET * (BUCKETS + 1), 'NX') end

-- The most read rows of the last minute, as {row, reads, milliseconds in which they were counted}.
local function rank()
  local keys, total, ranking = {}, fleet .. ':reads:total', {}
  for age = 0, BUCKETS - 1 do
    keys[age + 1] = reads_key(age)
    -- A row needs room to gather reads only in the current bucket.
    redis.call('ZREMRANGEBYRANK', keys[age + 1], 0, -(age == 0 and KEPT or KEPT / 4) - 1)
  end
  redis.call('ZUNIONSTORE', total, BUCKETS, unpack(keys))
  local top = redis.call('ZRANGE', total, 0, TOP - 1, 'REV', 'WITHSCORES')
  redis.call('UNLINK', total)
  for i = 1, #top, 2 do
    local age = BUCKETS - 1
    while age > 0 and not redis.call('ZSCORE', keys[age + 1], top[i]) do age = age - 1 end
    ranking[#ranking + 1] = {top[i], tonumber(top[i + 1]), math.max(1000, now - (bucket - age) * BUCKET)}
  end
  return cmsgpack.pack(ranking)
end

local ranked = tonumber(redis.call('HGET', fleet, 'ranked')) or 0
if math.abs(now - ranked) >= RANK_EVERY then
  ranked = now
  redis.call('HSET', fleet, 'ranked', now, 'ranking', rank())
end

-- One process a second is handed the pinned rows, to refresh those that are due.
local pins = redis.call('EXISTS', fleet .. ':pins')
if pins == 1 then redis.call('PEXPIRE', fleet .. ':pins', 30 * DAY) end
local tends = pins_due and redis.call('SET', fleet .. ':tender', process, 'PX', 1000, 'NX') and 1 or 0

redis.call('PEXPIRE', fleet, 2 * DAY)
return {
  now, type(info) == 'string' and info or false, tonumber(redis.call('HGET', fleet, 'replaced')), audited,
  ranked, ranked ~= ranking_seen and redis.call('HGET', fleet, 'ranking'), pins, tends,
}
