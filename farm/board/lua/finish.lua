-- A worker settles a ticket. Without the lease, as when it is late or says it twice, nothing changes.
if not holds(arg.ticket, arg.token) then return 0 end
for _, suspect in ipairs(arg.suspects) do
  local worker, toolkit, suspicion = unpack(suspect)
  call('HSETNX', P .. 'suspicions:' .. worker, toolkit, suspicion)
end
finish(arg.ticket, arg.outcome, arg.failed)
return 1
