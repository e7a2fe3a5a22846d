-- Who is here, and what waits. It writes nothing, so it also answers when Redis is full.
local workers, lanes = {}, {}
for _, name in ipairs(call('ZRANGEBYSCORE', 'farm:worker-expiry', now, '+inf')) do
  workers[#workers + 1] = call('HGET', 'farm:workers', name) or nil
end
for _, lane in ipairs(call('SMEMBERS', P .. 'lanes')) do
  lanes[#lanes + 1] = { lane, call('ZCARD', P .. 'lane:' .. lane) }
end
return { workers, lanes }
