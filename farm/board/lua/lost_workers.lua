-- The workers that were lost within a day, the latest first, each as its WorkerInfo and its last heartbeat.
-- It writes nothing. If the last worker dies while no build runs, nobody drops it, so it is still registered.
local lost, seen = {}, call('ZREVRANGEBYSCORE', P .. 'last-seen', '+inf', now - DAY, 'WITHSCORES')
for place = 1, #seen, 2 do
  local name = seen[place]
  if tonumber(call('ZSCORE', 'farm:worker-expiry', name) or 0) < now then
    local info = call('HGET', P .. 'lost', name) or call('HGET', 'farm:workers', name)
    if counts_as_lost(info) then lost[#lost + 1] = { info, seen[place + 1] } end
  end
end
return lost
