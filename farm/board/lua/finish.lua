-- A worker settles a ticket. Without the lease, as when it is late or says it twice, nothing changes.
if not holds(arg.ticket, arg.token) then return 0 end
for worker, quarantine in pairs(arg.quarantine) do call('HSET', P .. 'quarantine', worker, quarantine) end
finish(arg.ticket, arg.outcome, arg.failed)
return 1
