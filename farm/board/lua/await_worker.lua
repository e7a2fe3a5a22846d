-- A build can post nothing until a worker has told it of a toolkit. An autoscaler must see it all the same.
call('ZREMRANGEBYSCORE', P .. 'awaited', '-inf', now)
for _, needs in ipairs(arg.needs) do call('ZADD', P .. 'awaited', now + 2 * TICK, arg.arch .. ' ' .. needs) end
