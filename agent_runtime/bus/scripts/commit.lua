-- Stores a result and acknowledges its message in one step. The first result wins: whoever holds the lease, or with
-- `holder`, only while that worker does.
local box, entry, seen, result, reply, channel = unpack(ARGV, 1, 6)
local default_retention, id, dead_letter, holder, took_s, has_failed = unpack(ARGV, 7, 12)

if holder ~= '' and not redis.pcall('XPENDING', box, 'workers', entry, entry, 1, holder)[1] then
  return 0
end
local retention = redis.call('HGET', 'fw:limits', 'retention_s') or default_retention
local first = redis.call('SET', result, reply, 'NX', 'EX', retention)
if first then
  redis.call('EXPIRE', seen, retention)
  -- If one of its children is a dead letter, the replay starts from this message.
  if redis.call('DEL', seen .. '#children') == 1 and has_failed == '1' then
    for _, stored in ipairs(redis.call('XRANGE', box, entry, entry)) do
      redis.call('SET', seen .. '#failed', stored[2][2], 'EX', retention)
    end
  end
  if dead_letter ~= '' then
    redis.call('HSET', 'fw:dead', id, dead_letter)
  end
  if channel ~= '' then
    redis.call('PUBLISH', channel, reply)
  end
end
local shares, tenant = string.match(box, '^[^#]*') .. '#shares', string.match(box, '^[^#]*#[^#]*(#.*)$') or '#'
if tonumber(took_s) > 0 and redis.call('EXISTS', shares) == 1 then
  redis.call('HINCRBYFLOAT', shares, tenant, took_s)
end
redis.call('XACK', box, 'workers', entry)
redis.call('XDEL', box, entry)
return first and 1 or 0
