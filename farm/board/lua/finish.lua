-- A worker settles a ticket. Without the lease, as when it is late or says it twice, nothing changes.
if not holds(arg.ticket, arg.token) then return 0 end
for worker, suspicion in pairs(arg.suspects) do call('HSETNX', P .. 'suspects', worker, suspicion) end
finish(arg.ticket, arg.outcome, arg.failed)
return 1
