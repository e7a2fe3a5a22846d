-- A coordinator opens a build.
if is_open(arg.build) then return end
call('HSET', build_key(arg.build), 'priority', arg.priority, 'user', arg.user, 'arch', arg.arch,
  'fail_fast', arg.fail_fast and 1 or 0, 'slots', 0, 'opened', now)
call('ZADD', P .. 'builds', now + arg.lease, arg.build)
