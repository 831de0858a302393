-- One process's heartbeat: it reports, and hears from the fleet. The keys share a hash tag: the fleet's state,
-- its pins, the number of this process's last report, a key to work in, the reads of each period of the
-- last minute (the newest, which began at `period`, first), and the hashes that the counts go to.
local DAY, ROLE, PERIOD, PERIODS, KEPT, TOP, RANK_EVERY = 86400000, 700, 5000, 12, 1000, 100, 500
local fleet, pins_key, last_report, total = unpack(KEYS, 1, 4)
local read_keys = {unpack(KEYS, 5, 4 + PERIODS)}
local process, audits, period, number, reads, counts, ranking_seen, pins_due = unpack(cmsgpack.unpack(ARGV[2]))

-- A script that starts with a delete may go on writing when Redis is full.
ask('HDEL', fleet, '')
redis.pcall('PUBLISH', process, 'alive')

local known, replaced, ranked = unpack(redis.call('HMGET', fleet, 'identity', 'replaced', 'ranked'))
if known ~= identity then
  replaced = known and now or 0
  redis.call('HSET', fleet, 'identity', identity, 'replaced', replaced)
end

local function holder(role) return string.match(redis.call('HGET', fleet, role) or '', '^(%d+) (.*)$') end

-- Give this process a role for `length`, unless another has it. `again`: it may follow itself at once.
local function take(role, length, again)
  local ends, taker = holder(role)
  local left = (ends or 0) - now
  if left > 0 and left <= length and not (again and taker == process) then return 0 end
  redis.call('HSET', fleet, role, (now + length) .. ' ' .. process)
  return 1
end

-- A database has two seats, so that two processes at most wait for it, however slow it is. The standby's is
-- taken only while an audit is overdue. An auditor that is stuck moves there, or else stays where it is.
local function seat(database, ability, is_overdue)
  local auditor, standby = 'auditor:' .. database, 'standby:' .. database
  if ability == 'able' then
    if take(auditor, ROLE, true) == 1 then return 'auditor' end
    if is_overdue and take(standby, ROLE, true) == 1 then return 'standby' end
  elseif ability == 'failing' then  -- such processes try again by turns
    if is_overdue and take(standby, ROLE, false) == 1 then return 'standby' end
  elseif ability == 'stuck' and take(standby, ROLE, true) == 0 and select(2, holder(auditor)) == process then
    take(auditor, ROLE, true)
  end
  return ''
end

-- For each database: when its latest audit began, and this process's role.
local audited = {}
for i, audit in ipairs(audits) do
  local database, began, needed_after, ability = unpack(audit)
  local latest = tonumber(redis.call('HGET', fleet, 'audit:' .. database)) or 0
  if latest > now then latest = 0 end
  if began > latest and began <= now then
    latest = began
    redis.call('HSET', fleet, 'audit:' .. database, began)
  end
  audited[i] = {latest, seat(database, ability, latest <= needed_after)}
end

-- A report whose reply was lost is sent again, and must count once.
if number > (tonumber(redis.call('GET', last_report)) or 0) then
  redis.call('SET', last_report, number, 'EX', 600)
  for i, of_bucket in ipairs(counts) do
    local key = KEYS[4 + PERIODS + i]
    for _, each in ipairs(of_bucket) do redis.call('HINCRBY', key, each[1], each[2]) end
    redis.call('EXPIRE', key, 3700, 'NX')
  end
  for _, read in ipairs(reads) do redis.call('ZINCRBY', read_keys[1], read[2], read[1]) end
  redis.call('PEXPIRE', read_keys[1], PERIOD * (PERIODS + 1), 'NX')
end

-- The most read rows of the last minute, as {row, reads, milliseconds in which they were counted}.
-- That time is the same for all rows: it is shorter than a minute only if no row was read before.
local function rank()
  local ranking, counted = {}, 1000
  for at, key in ipairs(read_keys) do
    -- A row needs room to gather reads only in the current period.
    redis.call('ZREMRANGEBYRANK', key, 0, -(at == 1 and KEPT or KEPT / 4) - 1)
    if redis.call('EXISTS', key) == 1 then counted = math.max(1000, now - period + (at - 1) * PERIOD) end
  end
  redis.call('ZUNIONSTORE', total, PERIODS, unpack(read_keys))
  local top = redis.call('ZRANGE', total, 0, TOP - 1, 'REV', 'WITHSCORES')
  redis.call('UNLINK', total)
  for i = 1, #top, 2 do ranking[#ranking + 1] = {top[i], tonumber(top[i + 1]), counted} end
  return cmsgpack.pack(ranking)
end

ranked = tonumber(ranked) or 0
if math.abs(now - ranked) >= RANK_EVERY then
  ranked = now
  redis.call('HSET', fleet, 'ranked', now, 'ranking', rank())
end

-- One process a second is handed the pinned rows, to refresh those that are due.
local pins = redis.call('PEXPIRE', pins_key, 30 * DAY)
local tends = pins_due and take('tender', 1000, false) or 0

redis.call('PEXPIRE', fleet, 2 * DAY)
return {
  now, tonumber(replaced), audited,
  ranked, ranked ~= ranking_seen and redis.call('HGET', fleet, 'ranking'), pins, tends,
}
