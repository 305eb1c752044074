-- Accepts a message once. Keys come in ARGV because ACLs would demand write access to everything in KEYS.
local box, seen, digest, envelope, channel, sender = unpack(ARGV, 1, 6)
local replica, default_size, default_rate, acknowledgement, result = unpack(ARGV, 7, 11)

-- Published from here, so that it cannot come after the result.
local function acknowledge()
  if acknowledgement ~= '' then
    redis.call('PUBLISH', channel, acknowledgement)
  end
end

local earlier = redis.call('GET', seen)
if earlier and string.sub(earlier, 1, #digest) ~= digest then
  return {'clash'}
elseif earlier then
  acknowledge()
  local stored = acknowledgement ~= '' and redis.call('GET', result)
  if stored then
    redis.call('PUBLISH', channel, stored)
  end
  return {'accepted'}
end
-- Checked here, so that nothing lands in a mailbox that has just been retired.
if replica ~= '' and redis.call('HEXISTS', 'fw:addresses', replica) == 0 then
  return {'unknown'}
end
-- Steps and runner jobs have no sender: they belong to work that was already accepted.
if sender ~= '' then
  local limits = redis.call('HMGET', 'fw:limits', 'mailbox', 'messages_per_minute')
  local size, rate = tonumber(limits[1] or default_size), tonumber(limits[2] or default_rate)
  if redis.call('XLEN', box) >= size then
    return {'full', size}
  end
  local window = 'fw:rate:' .. sender
  local count = redis.call('INCR', window)
  if count == 1 then
    redis.call('EXPIRE', window, 60)
  end
  if count > rate then
    return {'hasty', rate, redis.call('TTL', window)}
  end
end
local entry = redis.call('XADD', box, '*', 'envelope', envelope, 'channel', channel)
redis.call('SET', seen, digest .. ' ' .. box .. ' ' .. entry)
acknowledge()
return {'accepted'}
