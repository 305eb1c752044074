-- Accepts a message once. Keys come in ARGV because ACLs would demand write access to everything in KEYS.
local box, seen, digest, envelope, channel, sender = unpack(ARGV, 1, 6)
local replica, default_size, default_rate, acknowledgement, result = unpack(ARGV, 7, 11)
local lane, bell, heard, bridge, since, parent = unpack(ARGV, 12, 17)
local MOST_LANES, REMEMBERED = 256, 256
local NEW_WORK_SHARE = 0.8 -- Of maxmemory, as in room.py.

-- Every bridge hears every publication, and the same text may be published twice on purpose. So each bridge counts
-- its hearings of a text, and the nth belongs to whichever gets here first with it.
if heard ~= '' then
  local taken = tonumber(redis.call('HGET', heard, 'taken') or 0)
  local before = tonumber(redis.call('HGET', heard, bridge))
  if not before then -- It has not heard those that were taken before it began to listen.
    before = taken
    while before > 0 and tonumber(redis.call('HGET', heard, before) or 0) >= tonumber(since) do
      before = before - 1
    end
  end
  -- A full Redis stops a script only at its first write, and only if that adds data. A bridge must get an answer.
  redis.call('PERSIST', heard)
  redis.call('HSET', heard, bridge, before + 1)
  redis.call('EXPIRE', heard, 60)
  if before < taken then
    return {'taken'}
  end
  redis.call('HSET', heard, 'taken', before + 1, before + 1, redis.call('GET', 'fw:bridges') or since)
  redis.call('HDEL', heard, before + 1 - REMEMBERED)
  if box == '' then
    return {'accepted'}
  end
end

-- Published from here, so that it cannot come after the result.
local function acknowledge()
  if acknowledgement ~= '' then
    redis.call('PUBLISH', channel, acknowledgement)
  end
end

-- A cancellation finds a message's children here, and no child can be added behind its back.
if parent and parent ~= '' then
  if redis.call('EXISTS', 'fw:cancel:' .. parent) == 1 then
    return {'cancelled'}
  elseif redis.call('EXISTS', 'fw:result:' .. parent) == 0 then
    redis.call('SADD', 'fw:seen:' .. parent .. '#children', string.sub(seen, #'fw:seen:' + 1))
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
local lanes, is_new = box .. '#lanes', lane ~= '' and redis.call('EXISTS', box .. lane) == 0
if is_new and redis.call('SCARD', lanes) >= MOST_LANES then
  lane, is_new = '', false
end
box = box .. lane
-- Steps and runner jobs have no sender: they belong to work that was already accepted.
if sender ~= '' then
  local memory = tostring(redis.pcall('INFO', 'memory'))
  local used = tonumber(string.match(memory, 'used_memory:(%d+)'))
  local most = tonumber(string.match(memory, 'maxmemory:(%d+)'))
  if used and most and most > 0 and used > NEW_WORK_SHARE * most then
    return {'no room', used, most}
  end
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
if is_new then
  redis.call('XGROUP', 'CREATE', box, 'workers', 0)
  redis.call('SADD', lanes, lane)
end
if lane ~= '' then -- A worker cannot wait on lanes that come and go.
  redis.call('XADD', bell, 'MAXLEN', 256, '*', 'lane', lane)
end
redis.call('SET', seen, digest .. ' ' .. box .. ' ' .. entry)
acknowledge()
return {'accepted'}
