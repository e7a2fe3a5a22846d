-- A worker announces itself and renews its leases. Returns HeartbeatReply.
local known = call('HGET', 'farm:workers', arg.name)
local holder, expiry = known and cjson.decode(known), tonumber(call('ZSCORE', 'farm:worker-expiry', arg.name) or 0)
if holder and holder.origin ~= arg.origin and expiry > now then
  -- Nil if the holder has no channel. One that has lost its connection gets the usual time to come back.
  local channel, connected = holder.channel or '', nil
  if channel ~= '' then connected = is_subscribed(channel) end
  if connected == false then call('ZADD', P .. 'disconnected', 'NX', now + RECONNECT_SECONDS, channel) end
  if connected ~= false or tonumber(call('ZSCORE', P .. 'disconnected', channel)) > now then
    return cjson.encode({ holder = { expiry = expiry, paused = holder.paused, is_connected = connected } })
  end
  drop_killed_worker(channel)
elseif holder and holder.origin ~= arg.origin then
  drop_worker(arg.name)
end
call('HSET', 'farm:workers', arg.name, arg.info)
call('ZADD', 'farm:worker-expiry', now + arg.lease, arg.name)
-- A lost worker stays so until it has started again, since that may fail.
if cjson.decode(arg.info).paused ~= 'starting' then
  call('ZADD', P .. 'last-seen', now, arg.name)
  call('HDEL', P .. 'lost', arg.name)
end

local revoked, others, undescribed = {}, {}, {}
for _, toolkit in ipairs(arg.toolkits) do
  if call('EXPIRE', P .. 'toolkit:' .. toolkit, arg.toolkit_seconds) == 0 then
    undescribed[#undescribed + 1] = cjson.encode(toolkit)
    call('HSET', P .. 'arches', toolkit:match('[^+]*'), arg.arch)
  end
end
for _, lease in ipairs(arg.leases) do
  local id, token = unpack(lease)
  if holds(id, token) then
    call('ZADD', P .. 'leases', now + arg.lease, id)
    if arg.stopping then call('HSET', ticket_key(id), 'stopping', 1) end
  else
    revoked[#revoked + 1] = cjson.encode(token .. ' ' .. id)
  end
end
call('ZREM', P .. 'disconnected', arg.channel)
expire()
local subscribed = arg.channel ~= '' and is_subscribed(arg.channel)
if subscribed then call('SADD', P .. 'connected', arg.channel) end
for _, protocol in ipairs(call('ZRANGEBYSCORE', 'farm:protocols', now, '+inf')) do
  if tonumber(protocol) ~= arg.protocol then others[#others + 1] = protocol end
end
return string.format(
  '{"revoked":[%s],"drained":%s,"suspicions":[%s],"undescribed":[%s],"other_protocols":[%s],"unsubscribed":%s,' ..
  '"workers":%d,"drained_by":%s}',
  table.concat(revoked, ','), tostring(call('SISMEMBER', DRAINED, arg.name) == 1),
  table.concat(call('HVALS', P .. 'suspicions:' .. arg.name), ','), table.concat(undescribed, ','),
  table.concat(others, ','), tostring(subscribed == false), call('HLEN', 'farm:workers'),
  cjson.encode(call('HGET', 'farm:drained-by', arg.name) or ''))
