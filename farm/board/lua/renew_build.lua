-- A coordinator's heartbeat. Returns BuildStatus. Redis may have evicted any key, or gone back to older data.
call('ZADD', 'farm:protocols', now + arg.lease, arg.protocol)
if is_open(arg.build) then
  call('ZADD', P .. 'builds', now + arg.lease, arg.build)
  if arg.demand then call('HSET', P .. 'demands', arg.build, arg.demand) end
end
expire()

local function has_work()
  for _, name in ipairs(call('SMEMBERS', P .. 'queues')) do
    local build, needs = name:match('^(%S+) (.*)$')
    local can_start = build == arg.build and may_start(build, cjson.decode(needs))
    if can_start and find_head({ name = name, build = build, needs_text = needs }) then return true end
  end
  for _, id in ipairs(call('ZRANGE', P .. 'leases', 0, -1)) do
    if call('HEXISTS', ticket_key(id), 'want:' .. arg.build) == 1 then return true end
  end
  return false
end

-- The tickets and events of a build only ever grow.
if not is_open(arg.build) or call('SCARD', P .. 'posted:' .. arg.build) < arg.posted then return 'forgotten' end
local unheard = call('XLEN', P .. 'events:' .. arg.build) - arg.heard
if unheard < 0 then return 'forgotten' end
return (unheard > 0 or has_work()) and 'working' or 'idle'
