-- A worker has something to tell the builds that want a ticket.
if holds(arg.ticket, arg.token) then
  emit(wanters(arg.ticket),
    { what = arg.what, ticket = arg.ticket, worker = arg.worker, held_up_for = arg.wanted, text = arg.text })
end
