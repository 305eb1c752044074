-- Removes a replica's address. What it had accepted goes to its pool, and is answered on the same channel.
local replica, box, pool = unpack(ARGV)

for _, entry in ipairs(redis.call('XRANGE', box, '-', '+')) do
  local moved = redis.call('XADD', pool, '*', unpack(entry[2]))
  local readable, seen = pcall(function() return 'fw:seen:' .. cjson.decode(entry[2][2]).id end)
  local earlier = readable and redis.call('GET', seen)
  if earlier then
    redis.call('SET', seen, string.match(earlier, '%S+') .. ' ' .. pool .. ' ' .. moved, 'KEEPTTL')
  end
end
redis.call('DEL', box, box .. '#parked')
redis.call('HDEL', 'fw:addresses', replica)
