-- Takes or renews a lock that is free or already ours. A time of 0 releases it.
local key, holder, ms = unpack(ARGV)

if (redis.call('GET', key) or holder) ~= holder then
  return 0
elseif ms == '0' then
  redis.call('DEL', key)
else
  redis.call('SET', key, holder, 'PX', ms)
end
return 1
