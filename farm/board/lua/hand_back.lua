-- A worker returns a ticket: untried, or with an attempt and what the next one needs.
if not holds(arg.ticket, arg.token) then return end
if arg.attempt then
  add_attempt(arg.ticket, arg.attempt)
  call('HSET', ticket_key(arg.ticket), 'needs', arg.needs, 'memory', arg.memory, 'lost', 0)
end
requeue(arg.ticket)
