-- A worker says goodbye, unless its name has passed to another.
local known = call('HGET', 'farm:workers', arg.name)
if known and cjson.decode(known).origin == arg.origin then drop_worker(arg.name) end
