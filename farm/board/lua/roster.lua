-- Who is here. It writes nothing, so it also answers when Redis is full.
local workers = {}
for _, name in ipairs(call('ZRANGEBYSCORE', 'farm:worker-expiry', now, '+inf')) do
  workers[#workers + 1] = call('HGET', 'farm:workers', name) or nil
end
return workers
