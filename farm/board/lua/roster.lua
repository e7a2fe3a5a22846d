-- Who is here, and what waits. It writes nothing, so it also answers when Redis is full.
local workers, queues = {}, {}
for _, name in ipairs(call('ZRANGEBYSCORE', 'farm:worker-expiry', now, '+inf')) do
  workers[#workers + 1] = call('HGET', 'farm:workers', name) or nil
end
for _, queue in ipairs(call('SMEMBERS', P .. 'queues')) do
  queues[#queues + 1] = { queue, call('ZCARD', P .. 'queue:' .. queue) }
end
return { workers, queues }
