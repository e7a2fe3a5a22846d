-- A kernel's worker needs no more of a batch. Others stop its keys when they next renew them.
if has_batch(arg.batch) then call('UNLINK', batch_key(arg.batch.ticket), waiting_keys(arg.batch.ticket)) end
