-- A kernel's worker has put a batch's files in the store, so other workers can take its keys.
if not has_batch(arg.batch) then return end
call('HSET', batch_key(arg.batch.ticket), 'blob', arg.blob)
wake_idle_workers(call('HGET', ticket_key(arg.batch.ticket), 'worker'))
