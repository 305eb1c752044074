-- Takes a waiting message out of its worker's hands. It stays in its stream, where only wake.lua finds it again.
local box, lane, entry, worker, condition = unpack(ARGV)

if redis.pcall('XPENDING', lane, 'workers', entry, entry, 1, worker)[1] then
  redis.call('XACK', lane, 'workers', entry)
  redis.call('HSET', box .. '#parked', cjson.encode({lane, entry}), condition)
end
