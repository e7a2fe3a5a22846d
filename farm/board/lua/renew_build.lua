-- A coordinator's heartbeat. Returns 1 if the board still has all that the build has posted and heard.
-- Both only ever grow, so a shortfall means that Redis went back to older data.
call('ZADD', 'farm:protocols', now + arg.lease, arg.protocol)
call('ZADD', P .. 'builds', 'XX', now + arg.lease, arg.build)
expire()
return is_open(arg.build) and call('SCARD', P .. 'posted:' .. arg.build) >= arg.posted
  and call('XLEN', P .. 'events:' .. arg.build) >= arg.heard
