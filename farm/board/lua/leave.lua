-- A worker says goodbye, unless its name has passed to another. One that has failed counts as lost.
local known = call('HGET', 'farm:workers', arg.name)
if not (known and cjson.decode(known).origin == arg.origin) then return end
drop_worker(arg.name)
if not arg.has_failed then forget_worker(arg.name) end
