-- A coordinator posts shards. A ticket that another build has posted is joined, not repeated.
-- Returns the joined tickets.
local joined = {}
if not is_open(arg.build) then return joined end

local function join(id, rank)
  local needs, worker, slot = unpack(call('HMGET', ticket_key(id), 'needs', 'worker', 'slot'))
  -- If Redis has evicted the leases, a dead worker would hold it for ever.
  if worker then call('ZADD', P .. 'leases', 'NX', now + arg.lease, id) end
  if slot then
    emit({ arg.build }, { what = 'started', ticket = id, worker = worker, slot = tonumber(slot) })
  elseif not worker then
    enqueue(arg.build, needs, id, rank)
  end
end

for _, shard in ipairs(arg.shards) do
  local fresh = {}
  for _, pair in ipairs(shard.tickets) do
    local id, ticket = unpack(pair)
    if call('SADD', P .. 'posted:' .. arg.build, id) == 1 then
      if call('EXISTS', ticket_key(id)) == 1 then
        join(id, shard.rank)
        joined[#joined + 1] = id
      else
        call('HSET', ticket_key(id), 'ticket', ticket, 'needs', shard.needs, 'memory', shard.memory)
        fresh[#fresh + 1] = id
      end
      call('HSET', ticket_key(id), 'want:' .. arg.build, 1)
    end
  end
  if #fresh > 0 then enqueue(arg.build, shard.needs, table.concat(fresh, ' '), shard.rank) end
end
return joined
