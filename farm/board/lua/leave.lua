-- A worker says goodbye, unless its name has passed to another.
local known = call('HGET', 'farm:workers', arg.name)
if known and cjson.decode(known).origin == arg.origin then
  call('HDEL', 'farm:workers', arg.name)
  call('ZREM', 'farm:worker-expiry', arg.name)
end
