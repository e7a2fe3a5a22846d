-- A coordinator has better estimates for shards that may still be waiting.
for _, shard in ipairs(arg.shards) do
  local queue = P .. 'queue:' .. arg.build .. ' ' .. shard.needs
  local rank = call('ZSCORE', queue, shard.member)
  if rank and tonumber(rank) < FRONT then
    call('ZADD', queue, shard.rank, shard.member)
    for id in shard.member:gmatch('%S+') do
      -- One that another build has had retried has other needs, and keeps the memory that the retry got.
      if call('HGET', ticket_key(id), 'needs') == shard.needs then
        call('HSET', ticket_key(id), 'memory', shard.memory)
      end
    end
  end
end
