-- Takes messages from a mailbox and its lanes. A lane holds one tenant's work, perhaps for one kind of machine.
local box, worker, kind, wanted, most, lease_ms = unpack(ARGV, 1, 6)
local passed_over = {}
for k = 7, #ARGV do
  passed_over[ARGV[k]] = true
end

local lanes, in_hand = {}, {}
local function consider(key, tenant, is_ours)
  local held = redis.call('XPENDING', key, 'workers')[1]
  in_hand[tenant] = (in_hand[tenant] or 0) + held
  if is_ours then
    table.insert(lanes, {key = key, tenant = tenant, held = held, waiting = redis.call('XLEN', key) - held})
  end
end

consider(box, '', true)
local has_lanes = false
for _, name in ipairs(redis.call('SMEMBERS', box .. '#lanes')) do
  local key, made_for, tenant = box .. name, string.match(name, '^#([^#]*)#(.*)$')
  if redis.call('XLEN', key) == 0 then
    redis.call('SREM', box .. '#lanes', name)
    redis.call('DEL', key)
  else
    has_lanes = true
    -- Another kind of machine takes it only when none of that kind is left.
    local offer = 'fw:offer:' .. string.sub(box, #'fw:box:' + 1) .. '#' .. made_for
    consider(key, tenant, made_for == '' or made_for == kind or redis.call('EXISTS', offer) == 0)
  end
end

-- The oldest whose lease has run out, with how often it has been delivered, who had it, and how many ms ago.
if wanted == 'stale' then
  for _, lane in ipairs(lanes) do
    local stale = lane.held > 0 and redis.call('XPENDING', lane.key, 'workers', 'IDLE', lease_ms, '-', '+', 1)[1]
    local claimed = stale and redis.call('XCLAIM', lane.key, 'workers', worker, lease_ms, stale[1])[1]
    if claimed then
      return {{lane.key, claimed[1], claimed[2], stale[4] + 1, stale[2], stale[3]}}
    end
  end
  return {}
end

-- Next is the tenant with the least in hand, and then the one that has had the least working time. A tenant that has been
-- away starts level with the last one served, so it cannot save up its turns.
local shares, taken = box .. '#shares', {}
while has_lanes and #taken < tonumber(most) do
  local level, best = tonumber(redis.call('HGET', shares, 'level') or 0), nil
  for _, lane in ipairs(lanes) do
    if lane.waiting > 0 and not passed_over[lane.tenant] then
      lane.used = tonumber(redis.call('HGET', shares, '#' .. lane.tenant) or 0)
      local ahead = best and in_hand[best.tenant] - in_hand[lane.tenant]
      if not best or ahead > 0 or (ahead == 0 and lane.used < best.used) then
        best = lane
      end
    end
  end
  if not best then
    break
  end
  local found = redis.call('XREADGROUP', 'GROUP', 'workers', worker, 'COUNT', 1, 'STREAMS', best.key, '>')
  local entry = found and found[1][2][1]
  best.waiting = entry and best.waiting - 1 or 0
  if entry then
    in_hand[best.tenant] = in_hand[best.tenant] + 1
    if redis.call('HLEN', shares) > 256 then -- Of tenants long gone.
      redis.call('DEL', shares)
    end
    level = math.max(level, best.used)
    redis.call('HSET', shares, 'level', level, '#' .. best.tenant, level + 0.001)
    redis.call('EXPIRE', shares, 86400)
    table.insert(taken, {best.key, entry[1], entry[2], 1})
  end
end
return taken
