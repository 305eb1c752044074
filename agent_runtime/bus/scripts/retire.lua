-- Removes a replica's address. What it had accepted goes to its pool, and is answered on the same channel.
local replica, box, pool = unpack(ARGV)

for _, entry in ipairs(redis.call('XRANGE', box, '-', '+')) do
  redis.call('XADD', pool, '*', unpack(entry[2]))
end
redis.call('DEL', box)
redis.call('HDEL', 'fw:addresses', replica)
