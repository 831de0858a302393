-- Count values against their quotas and the budget, and return those that have to make room for them.
-- KEYS are the quotas, each a sorted set of "<variant> <slot>". A member's score is when it was last used, with
-- the logarithm of its size in the low bits. The member "" has minus the sum of those sizes, so a quota is lost
-- whole or not at all. The longest unused go first. Those that expired or were written stay counted until then.
-- `values` has {quota, member, bytes} for each. With no bytes, it was read again, and gets a head start.
-- Replies with the bytes that are now counted, and {quota, member} for each value to evict.
local budget, limits, life, head_start, values = unpack(cmsgpack.unpack(ARGV[2]))
local SIZES, TICK, SLACK, MAX_EVICTED = 8192, 10, 0.02, 1000 + #values
local function size_in(score) return math.floor(2 ^ (score % SIZES / 256)) end
local function score_of(time, size) return math.floor(time / TICK) * SIZES + size end

-- The values are stored already, so they must be counted even if that filled Redis: start with a delete.
ask('ZREM', KEYS[1], ' ')
local bytes, counts, total, evicted, is_changed = {}, {}, 0, {}, {}
for quota, key in ipairs(KEYS) do
  bytes[quota] = -(tonumber(ask('ZSCORE', key, '')) or 0)
  total = total + bytes[quota]
end

local function count(quota)
  counts[quota] = counts[quota] or redis.call('ZCARD', KEYS[quota]) - (redis.call('ZSCORE', KEYS[quota], '') and 1 or 0)
  return counts[quota]
end

local function add(quota, number, size)
  counts[quota] = counts[quota] and counts[quota] + number
  bytes[quota], total, is_changed[quota] = bytes[quota] + size, total + size, true
end

local function oldest(quota)
  local found = redis.call('ZRANGE', KEYS[quota], 1, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
  return {quota, found[1], tonumber(found[2]) or math.huge}
end

-- Returns the quota's next oldest.
local function evict(head)
  local quota, member, score = unpack(head)
  redis.call('ZREM', KEYS[quota], member)
  add(quota, -1, -size_in(score))
  evicted[#evicted + 1] = {quota, member}
  return oldest(quota)
end

local function make_room(new_counts, new_bytes)
  for quota, number in pairs(new_counts) do
    if limits[quota] > 0 and count(quota) + number > limits[quota] then
      local head = oldest(quota)
      while head[2] and count(quota) + number > limits[quota] and #evicted < MAX_EVICTED do head = evict(head) end
    end
  end
  if total + new_bytes <= budget then return end
  -- A little more than is needed goes, so that evictions come in batches.
  local heads, goal = {}, math.max(budget * (1 - SLACK), budget - 262144)
  for quota = 1, #KEYS do heads[quota] = oldest(quota) end
  while total + new_bytes > goal and #evicted < MAX_EVICTED do
    table.sort(heads, function(one, other) return one[3] < other[3] end)
    if not heads[1][2] then return end
    heads[1] = evict(heads[1])
  end
end

local scores, new_counts, new_bytes = {}, {}, 0
for at, value in ipairs(values) do
  local quota, member, size = unpack(value)
  local old = tonumber(redis.call('ZSCORE', KEYS[quota], member))
  if size then
    if old then
      redis.call('ZREM', KEYS[quota], member)
      add(quota, -1, -size_in(old))
    end
    local used = math.max(now, math.floor((old or 0) / SIZES) * TICK)
    scores[at] = score_of(used, math.ceil(256 * math.log(size) / math.log(2)))
    new_counts[quota], new_bytes = (new_counts[quota] or 0) + 1, new_bytes + size_in(scores[at])
  elseif old then
    redis.call('ZADD', KEYS[quota], score_of(now + head_start, old % SIZES), member)
  end
end

-- Room is made first, so that the newest values get their chance of a second read.
make_room(new_counts, new_bytes)
for at, score in pairs(scores) do
  local quota, member = unpack(values[at])
  if redis.call('ZADD', KEYS[quota], 'NX', score, member) == 1 then add(quota, 1, size_in(score)) end
  new_counts[quota] = 0
end
make_room(new_counts, 0)

for quota in pairs(is_changed) do
  redis.call('ZADD', KEYS[quota], -bytes[quota], '')
  cover(KEYS[quota], life)
end
return {total, evicted}
