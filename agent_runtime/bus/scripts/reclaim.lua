-- Takes over the oldest message whose lease has run out, and says how often it has been delivered.
local box, worker, lease_ms = unpack(ARGV)

local stale = redis.call('XPENDING', box, 'workers', 'IDLE', lease_ms, '-', '+', 1)[1]
local claimed = stale and redis.call('XCLAIM', box, 'workers', worker, lease_ms, stale[1])[1]
return claimed and {claimed[1], claimed[2], stale[4] + 1} or false
