-- Renews a lease. A bare XCLAIM would steal the message back from a worker that has since taken it over.
local box, entry, worker, forgive, cancel = unpack(ARGV)

if redis.call('EXISTS', cancel) == 1 then
  return 'cancelled'
end
if not redis.pcall('XPENDING', box, 'workers', entry, entry, 1, worker)[1] then -- Its mailbox may be retired.
  return 'lost'
end
if forgive == '1' then
  redis.call('XCLAIM', box, 'workers', worker, 0, entry, 'RETRYCOUNT', 1, 'JUSTID')
else
  redis.call('XCLAIM', box, 'workers', worker, 0, entry, 'JUSTID')
end
return 'held'
