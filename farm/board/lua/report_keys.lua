-- A worker sends its KeyNews. Returns KeyStatus.
local news = arg.news
if call('HEXISTS', 'farm:workers', news.worker) == 1 then note_held(news.worker, news.held) end

local function offer(ticket, batch, build)
  local key = batch_key(ticket)
  call('HSET', key, 'id', batch.id, 'memory', string.format('%.0f', batch.memory), 'kept', batch.kept)
  -- The request for the files may have been lost.
  call('HDEL', key, 'wanted')
  if batch.blob then call('HSET', key, 'blob', batch.blob) end
  for _, worker in ipairs(batch.avoid) do call('HSET', key, 'avoid:' .. worker, 1) end
  for _, index in ipairs(batch.indexes) do call('ZADD', waiting_keys(ticket), index, index) end
  local queue = build .. ' ' .. call('HGET', ticket_key(ticket), 'needs')
  call('SADD', P .. 'batch-queues', queue)
  call('ZADD', P .. 'batch-queue:' .. queue, batch.rank, ticket)
  if batch.is_new then wake_idle_workers(news.worker) end
end

local kernels = {}
for _, kernel in ipairs(news.kernels) do
  local ticket, batch = kernel.ticket, kernel.batch
  for _, stop in ipairs(kernel.stops) do notify(stop[1], cjson.encode({ what = 'stop', token = stop[2] })) end
  local build, priority = first_wanter(ticket)
  if not build and holds(ticket, kernel.token) then
    -- Redis has evicted what would have dropped it. With no build it would wait for a slot for ever.
    requeue(ticket)
  elseif holds(ticket, kernel.token) then
    if not (batch and has_batch(ticket, batch.id)) then call('UNLINK', batch_key(ticket), waiting_keys(ticket)) end
    if batch then offer(ticket, batch, build) end
    if kernel.progress then
      emit(wanters(ticket), { what = 'progressed', ticket = ticket }, { progress = kernel.progress })
    end
    kernels[kernel.token] = { build = build, interactive = priority == 0, waiting = call('ZCARD', waiting_keys(ticket)) }
  end
end

local ended = {}
for _, batch in ipairs(news.others) do
  if has_batch(batch.ticket, batch.id) then
    if batch.is_barred then call('HSET', batch_key(batch.ticket), 'avoid:' .. news.worker, 1) end
    if batch.notice then notify(call('HGET', ticket_key(batch.ticket), 'worker'), batch.notice) end
  else
    ended[#ended + 1] = cjson.encode(batch.id)
  end
end
return string.format('{"kernels":%s,"ended_batches":%s}', cjson.encode(kernels), json_list(table.concat(ended, ',')))
