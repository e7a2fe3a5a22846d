-- A kernel's worker offers some of its tiling keys, for the first time or again. Returns BatchStatus.
local batch = arg.batch
if not holds(batch.ticket, arg.token) then return '{"waiting":0,"interactive":false}' end
if not has_batch(batch) then call('UNLINK', batch_key(batch.ticket), waiting_keys(batch.ticket)) end
call('HSET', batch_key(batch.ticket), 'id', batch.id, 'memory', batch.memory)
for _, index in ipairs(arg.indexes) do
  local holder = arg.why == 'overdue' and call('HGET', batch_key(batch.ticket), 'holder:' .. index)
  if holder then call('HSET', batch_key(batch.ticket), 'avoid:' .. holder, 1) end
  call('ZADD', waiting_keys(batch.ticket), arg.why == 'to_confirm' and OWNER_ONLY or index, index)
end
if batch.show_to_others then wake_idle_workers(call('HGET', ticket_key(batch.ticket), 'worker')) end
return cjson.encode(advertise(batch.ticket, batch.show_to_others))
