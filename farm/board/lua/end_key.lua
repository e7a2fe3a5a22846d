-- A worker has ended a tiling key. If the kernel runs on another, that one is told.
local batch = arg.key.batch
call('ZREM', P .. 'extra-keys:' .. arg.key.charged_to, arg.token)
if not (arg.notice and has_batch(batch)) then return end
-- Otherwise a host that fails at once would use up the whole batch.
if arg.failed_on then call('HSET', batch_key(batch.ticket), 'avoid:' .. arg.failed_on, 1) end
notify(call('HGET', ticket_key(batch.ticket), 'worker'), arg.notice)
