-- A worker comes to a later ticket of its shard. Returns 1 if it should run it.
if not holds(arg.ticket, arg.token) then return 0 end
if call('HEXISTS', ticket_key(arg.ticket), 'slot') == 1 then return 1 end
for _, build in ipairs(wanters(arg.ticket)) do
  if call('HEXISTS', build_key(build), 'halted') == 0 then
    begin(arg.ticket, arg.slot)
    return 1
  end
end
requeue(arg.ticket)
return 0
