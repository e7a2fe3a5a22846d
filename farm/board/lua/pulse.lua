-- A coordinator's heartbeat. Returns how many tickets the build has posted, or -1 if it is not open.
call('ZADD', 'farm:protocols', now + arg.lease, arg.protocol)
call('ZADD', P .. 'builds', 'XX', now + arg.lease, arg.build)
expire()
return is_open(arg.build) and call('SCARD', P .. 'posted:' .. arg.build) or -1
