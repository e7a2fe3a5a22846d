-- Each tick, a worker reports on its own batches and learns which batches have ended.
-- Returns pairs of a batch's id and its BatchStatus.
local statuses = {}
for _, batch in ipairs(arg.own) do
  if has_batch(batch) then
    call('HSET', batch_key(batch.ticket), 'memory', batch.memory)
    -- The request for the files may have been lost.
    call('HDEL', batch_key(batch.ticket), 'wanted')
    statuses[#statuses + 1] = { batch.id, cjson.encode(advertise(batch.ticket, batch.show_to_others)) }
    if batch.counts then
      emit(wanters(batch.ticket), { what = 'progressed', ticket = batch.ticket }, { tiling_keys = batch.counts })
    end
  end
end
for _, batch in ipairs(arg.others) do
  if has_batch(batch) then
    statuses[#statuses + 1] = { batch.id, cjson.encode(advertise(batch.ticket, false)) }
  end
end
for _, pair in ipairs(arg.extra) do call('ZADD', P .. 'extra-keys:' .. pair[2], 'XX', now + arg.lease, pair[1]) end
return statuses
