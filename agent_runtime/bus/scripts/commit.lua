-- Stores a result and acknowledges its message in one step. The first result wins, whoever holds the lease.
local box, entry, seen, result, reply, channel = unpack(ARGV, 1, 6)
local default_retention, id, dead_letter = unpack(ARGV, 7, 9)

local retention = redis.call('HGET', 'fw:limits', 'retention_s') or default_retention
local first = redis.call('SET', result, reply, 'NX', 'EX', retention)
if first then
  redis.call('EXPIRE', seen, retention)
  if dead_letter ~= '' then
    redis.call('HSET', 'fw:dead', id, dead_letter)
  end
  if channel ~= '' then
    redis.call('PUBLISH', channel, reply)
  end
end
redis.call('XACK', box, 'workers', entry)
redis.call('XDEL', box, entry)
return first and 1 or 0
