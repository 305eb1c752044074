-- Gives a worker the parked messages whose wait is over: one of their keys exists, or their time has come.
local box, worker, most, now = unpack(ARGV)

local parked, woken = redis.call('HGETALL', box .. '#parked'), {}
for k = 1, #parked, 2 do
  local condition = cjson.decode(parked[k + 1])
  if redis.call('EXISTS', unpack(condition.keys)) > 0 or tonumber(now) >= (condition.deadline or math.huge) then
    local lane, entry = unpack(cjson.decode(parked[k]))
    -- One that was cancelled meanwhile is gone, and its lane may be too.
    local claimed = redis.pcall('XCLAIM', lane, 'workers', worker, 0, entry, 'FORCE', 'RETRYCOUNT', 1)[1]
    redis.call('HDEL', box .. '#parked', parked[k])
    if claimed then
      table.insert(woken, {lane, entry, claimed[2], 1})
    end
    if #woken == tonumber(most) then
      break
    end
  end
end
return woken
