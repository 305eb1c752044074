-- How many messages a mailbox and its lanes hold.
local box = ARGV[1]

local count = redis.call('XLEN', box)
for _, lane in ipairs(redis.call('SMEMBERS', box .. '#lanes')) do
  count = count + redis.call('XLEN', box .. lane)
end
return count
